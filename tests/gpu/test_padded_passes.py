"""On a GPU, drafting changes no bit by default, and with --exact nothing else does."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from on_device import MODELS, WIDTH, answer, bits, device, load, spoiled, tokens  # noqa: F401
from tiny_models import write_gguf

from echodraft.backends import pass_width
from echodraft.backends.llama.backend import LlamaBackend

PLACEMENTS = [
    *((name, {}) for name in MODELS if name not in ("Mamba", "convolution and window")),
    ("convolution and window", {"cache_ram": 0}),  # its checkpoints would change the second request's rounding
    ("attention", {"gpu_layers": 2}),
    ("delta rule", {"gpu_layers": 3}),
    ("attention", {"gpu_layers": 2, "kernels": "stock"}),
    ("attention", {"kv_offload": False}),
    ("experts", {"cpu_moe": True}),
    ("experts", {"n_cpu_moe": 2, "op_offload": False}),
]


@pytest.mark.parametrize(("name", "placement"), PLACEMENTS, ids=str)
def test_drafting_changes_no_bit_as_the_cache_grows_past_a_step_and_to_its_end(tmp_path, name, placement):
    with load(MODELS[name](tmp_path / "model.gguf"), n_ctx=300, **placement) as engine:
        assert engine._runtime.info.width == WIDTH
        for length, limit in ((5, 16), (236, 64)):
            plain = answer(engine, tokens(length), limit, draft=False)
            drafted = answer(engine, tokens(length), limit, prediction=spoiled(plain))
            assert bits(drafted) == bits(plain)
            assert len(plain.tokens) == limit
        assert drafted.stats.accepted > 16


@pytest.mark.parametrize(("name", "placement"), PLACEMENTS, ids=str)
def test_each_placement_computes_what_the_cpu_does(tmp_path, name, placement):
    path, found = MODELS[name](tmp_path / "model.gguf"), []
    for settings in (placement, {"gpu_layers": 0}):
        with load(path, **settings) as engine:
            result = engine.generate(tokens(40), max_tokens=2, logprobs=1, ignore_eos=True)
            found.append([each.logprob for each in result.logprobs])
    assert found[0] == pytest.approx(found[1], abs=0.1)


def test_without_padding_drafts_change_the_logprobs(tmp_path):
    with load(MODELS["experts"](tmp_path / "model.gguf"), exact=False) as engine:
        plain = answer(engine, tokens(20), draft=False)
        assert bits(answer(engine, tokens(20), prediction=plain.tokens)) != bits(plain)
        assert "not exact" in engine._runtime.info.summary()


@pytest.mark.parametrize("name", ["attention", "sliding", "delta rule"])
def test_random_conversations_are_the_same_drafted_and_plain(tmp_path, name):
    """Each engine has its own prompt cache, in which conversations displace each other and come back."""
    path, choose = MODELS[name](tmp_path / "model.gguf"), random.Random(0)
    conversations, accepted, cached = [tokens(200, 1), tokens(70, 2)], 0, 0
    with load(path) as plain_engine, load(path) as engine:
        for turn in range(8):
            prompt = conversations[index := choose.randrange(2)]
            plain = answer(plain_engine, prompt, limit := choose.randint(10, 40), draft=False)
            drafted = answer(engine, prompt, limit, prediction=spoiled(plain, turn))
            assert (bits(drafted), drafted.stats.cached_tokens) == (bits(plain), plain.stats.cached_tokens)
            conversations[index] = [*prompt, *plain.tokens[: choose.choice([3, 99])], *tokens(9, turn)]
            accepted, cached = accepted + drafted.stats.accepted, cached + drafted.stats.cached_tokens
    assert accepted > 40 and cached > 400


@pytest.mark.parametrize("name", ["attention", "sliding", "delta rule"])
def test_with_exact_neither_company_nor_the_prompt_cache_changes_a_bit(tmp_path, name):
    path = MODELS[name](tmp_path / "model.gguf")
    prompts = [tokens(150)[:shared] + tokens(own, own) for shared, own in ((150, 5), (140, 30), (70, 9), (0, 40))]
    with load(path, exact=True, ubatch_size=64, cache_ram=0) as cold:
        expected = []
        for prompt in prompts:
            answer(cold, [5], 1)
            expected.append(answer(cold, prompt, 12, draft=False))
    with load(path, exact=True, ubatch_size=64, slots=3) as engine, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda p, e: answer(engine, p, 12, prediction=spoiled(e)), prompts * 2, expected * 2))
        assert "Output is exact" in engine._runtime.info.summary()
    assert list(map(bits, found)) == list(map(bits, expected * 2))
    assert any(each.stats.cached_tokens for each in found) == (name != "sliding")


def test_where_prefill_is_cheap_the_prompt_cache_changes_no_bit_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("echodraft.backends.llama.gpu_padding.CHEAP_PREFILL_S", 1e9)
    path = MODELS["experts"](tmp_path / "model.gguf")
    with load(path, ubatch_size=64) as engine, load(path, ubatch_size=64) as cold:
        second = [*tokens(100), *answer(engine, tokens(100), 40).tokens, 9]
        found = answer(engine, second)
        assert (bits(found), found.stats.cached_tokens) == (bits(answer(cold, second)), 64)
        assert "Output is exact" in engine._runtime.info.summary()


@pytest.mark.parametrize("name", ["attention", "sliding", "delta rule", "Mamba"])
def test_requests_share_passes_and_keep_their_own_text(tmp_path, name, monkeypatch):
    prompts, passes, forward = [tokens(10 + 30 * each, each) for each in range(5)], [], LlamaBackend.forward
    monkeypatch.setattr(
        LlamaBackend, "forward", lambda self, batch: passes.append(batch.entries) or forward(self, batch)
    )
    options = {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}
    with load(MODELS[name](tmp_path / "model.gguf"), slots=3) as engine:
        passes.clear()
        together = engine.generate_many(prompts, **options)
        assert max(map(len, passes)) > 1
        for prompt, found in zip(prompts, together, strict=True):
            alone = engine.generate(prompt, **options)
            assert [each.logprob for each in found.logprobs[:3]] == pytest.approx(
                [each.logprob for each in alone.logprobs[:3]], abs=0.05
            )
        assert "the prompt cache and other requests can" in engine._runtime.info.summary()


def test_a_saved_prompt_is_restored_and_drafting_still_changes_nothing(tmp_path):
    path, results = MODELS["sliding"](tmp_path / "model.gguf"), []
    for folder in ("plain", "drafted"):
        with load(path, cache_dir=tmp_path / folder) as engine:
            first = answer(engine, tokens(100), 8, draft=False)
        with load(path, cache_dir=tmp_path / folder) as engine:
            options = {"prediction": spoiled(results[0])} if results else {"draft": False}
            results.append(answer(engine, [*tokens(100), *first.tokens, 9], 300, **options))
    assert bits(results[0]) == bits(results[1])
    assert results[1].stats.cached_tokens >= 100 and results[1].stats.accepted > 80


def test_padding_stays_within_a_table_of_positions(tmp_path):
    with load(write_gguf(tmp_path / "model.gguf", "positions"), n_ctx=0, ubatch_size=64) as engine:
        assert len(answer(engine, tokens(engine.n_ctx - 6), 6).tokens) == 6


def test_a_model_that_cannot_take_padding_back_does_not_draft_and_says_why(tmp_path):
    with load(MODELS["Mamba"](tmp_path / "model.gguf")) as engine:
        plain = answer(engine, tokens(9), draft=False)
        drafted = answer(engine, tokens(9), prediction=plain.tokens)
        assert (bits(drafted), drafted.stats.drafted) == (bits(plain), 0)
        assert "cannot take padding back. --no-exact would be up to 3.7 times" in engine._runtime.info.summary()


def test_where_the_probe_fails_the_widest_pass_that_holds_is_taken(tmp_path, monkeypatch):
    forward = LlamaBackend.forward

    def rounding_by_place(self, batch):
        output = forward(self, batch)
        output.logits[0][2:] *= 1.0001
        return output

    monkeypatch.setattr(LlamaBackend, "forward", rounding_by_place)
    with load(MODELS["attention"](tmp_path / "model.gguf")) as engine:
        assert engine._runtime.info.width == 2
        assert "not bit-equal here. --no-exact would be up to 1.9 times" in engine._runtime.info.summary()


def test_a_second_load_repeats_no_probe(tmp_path, monkeypatch):
    path = MODELS["attention"](tmp_path / "model.gguf")
    load(path).close()
    for name in ("measure_widths", "is_bit_equal", "measure_prefill"):
        monkeypatch.delattr(pass_width, name)
    with load(path) as engine:
        assert engine._runtime.info.width == WIDTH


def test_a_real_model_copies_with_the_logprobs_of_plain_decoding(model):
    prompt = "def price(items, tax_rate):\ndef price(items, tax_rate):\ndef"
    with load(model, n_ctx=40, ubatch_size=24) as engine:
        plain, drafted = (engine.generate(prompt, max_tokens=8, logprobs=3, draft=on) for on in (False, True))
    assert bits(drafted) == bits(plain)
    assert drafted.stats.accepted >= 2 and "(items, tax" in drafted.text
