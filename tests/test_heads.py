"""Draft heads. slow/test_head_drafts.py compares their guesses with llama-server's."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from unittest.mock import Mock, patch

import numpy as np
import pytest
import tiny_families as tiny
from helpers import refusal, run
from scripted import FixedCosts, Insisting

import echodraft
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.chat.request import ChatRequest
from echodraft.chat.results import result_of
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.sequences import Sequences
from echodraft.drafting.heads import short_list
from echodraft.drafting.heads.base import Head
from echodraft.drafting.heads.likely_tokens import LikelyTokens
from echodraft.drafting.heads.opening import open_head, uses_mtp_layers
from echodraft.engine.loading import load_runtime
from random_models import standin

TOKENS = random.Random(0).choices(range(3, 259), k=120)
NOT_NUMBERS = np.full((64, 128), np.nan)
MEASURED_STEP_SECONDS = Head.step_seconds
SMALL = standin.Shape(4, 256, 256, 1, 1, 16, 50_000)


def open_model(model, head, slots=1, own=True, **settings):
    """The result has the model's sequences, and its `head`."""
    kernels = Kernels(instruction_set=instruction_set() if own else None)
    config = EngineConfig(model=model, n_ctx=256, threads=1, slots=slots, **settings)
    backend = open_llama(config, kernels, mtp=uses_mtp_layers(model, head))
    opened = open_head(backend, head)
    sequences = Sequences(backend, [opened] if opened else [])
    sequences.head, sequences.close = opened, backend.close
    return closing(sequences)


def guesses(sequences, slot, length):
    """Return the head's logits for the places after TOKENS[:length], of which the slot holds all but the last."""
    steps = ({slot: (place, TOKENS[length - 1 + place])} for place in range(3))
    return np.array([sequences.head.step(step)[slot].logits.copy() for step in steps])


def cold_guesses(sequences, length):
    sequences.truncate(0, 0)
    sequences.forward(Batch([BatchEntry(0, TOKENS[: length - 1], 1)]))
    return guesses(sequences, 0, length)


def source_of(runtime):
    (source,) = runtime.decoder.sequences.sources
    return source


@pytest.fixture(params=tiny.HEADS)
def files(request, tmp_path):
    return tiny.with_head(tmp_path, request.param)


@pytest.fixture(scope="module")
def standins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standins")
    return {accuracy: standin.write(folder / f"{accuracy}.gguf", SMALL, accuracy) for accuracy in (0, 0.76)}


@pytest.fixture
def opened(monkeypatch):
    """Opens runtimes on which a row costs a tenth of a pass, and so does a step of the head."""
    monkeypatch.setattr("echodraft.engine.loading.load_costs", lambda *_: FixedCosts(0.1))
    monkeypatch.setattr("echodraft.drafting.draft_model.load_costs", lambda *_: FixedCosts(0.1))
    for module in ("engine.runtime", "drafting.draft_model"):
        monkeypatch.setattr(f"echodraft.{module}.save_costs", lambda *_: None)
    monkeypatch.setattr(Head, "step_seconds", lambda *_: 0.1)

    def open_one(model, head=True, slots=1, **more):
        more |= {"head": head} if isinstance(head, bool) else {"draft_model": head}
        return closing(
            load_runtime(EngineConfig(model=model, n_ctx=512, threads=1, slots=slots, general_corpus=False, **more))
        )

    return open_one


def answer(runtime, prompt, limit=40, lookup=None, **options):
    request = ChatRequest(prompt, limit, **options)
    return result_of(
        runtime.submit(runtime.prompter.prepare(request, lookup or runtime.lookup)).result(), runtime.tokenizer
    )


@pytest.mark.parametrize("own", [True, False])
def test_a_head_guesses_alike_after_drafts_rejections_and_shared_passes(files, own):
    choose, length = random.Random(0), 9
    with open_model(*files, slots=3, own=own) as backend, open_model(*files, own=own) as cold:
        backend.forward(Batch([BatchEntry(1, TOKENS[: length - 1], 1)]))
        while length < 100:
            if choose.random() < 0.4:
                found, expected = guesses(backend, 1, length), cold_guesses(cold, length)
                assert np.abs(found - expected).max() <= (0 if own else 0.05)
            right, wrong = choose.randint(1, 5), choose.randint(0, 2)
            tokens = TOKENS[length - 1 :][:right] + [7] * wrong
            others = [BatchEntry(slot, [9] * choose.randint(1, 4), 1) for slot in (0, 2) if choose.random() < 0.5]
            backend.forward(Batch(sorted([*others, BatchEntry(1, tokens, len(tokens))], key=lambda entry: entry.slot)))
            length += right
            backend.accept(1, range(right))
            if missing := TOKENS[len(backend.slots[1].tokens) : length - 1]:
                backend.forward(Batch([BatchEntry(1, missing, 1)]))


def test_a_head_sees_more_than_the_last_token(files):
    with open_model(*files) as backend:
        expected = cold_guesses(backend, 40)
        backend.truncate(0, 0)
        backend.forward(Batch([BatchEntry(0, [*TOKENS[:30], 5, *TOKENS[31:39]], 1)]))
        assert not np.array_equal(guesses(backend, 0, 40), expected)


def test_a_saved_state_or_checkpoint_does_not_leave_a_head_blind(files):
    with open_model(*files, slots=2) as backend:
        expected = cold_guesses(backend, 50)
        whole, checkpoint = backend.save(0), backend.save(0, checkpoint=True)
        backend.forward(Batch([BatchEntry(0, [8] * 70, 1)]))
        for slot, state in ((0, checkpoint), (1, whole)):
            assert backend.restore(slot, state, TOKENS)
            assert np.array_equal(guesses(backend, slot, 50), expected)


def test_a_state_saved_with_or_without_a_head_serves_the_other(files):
    with open_model(*files) as with_head, open_model(files[0], False) as without:
        assert with_head.backend.state_identity == without.backend.state_identity
        for writer, reader in ((with_head, without), (without, with_head)):
            writer.truncate(0, 0)
            writer.forward(Batch([BatchEntry(0, TOKENS[:30], 1)]))
            assert reader.restore(0, writer.save(0), TOKENS)
            assert np.array_equal(
                *(each.forward(Batch([BatchEntry(0, TOKENS[30:33], 3, 0)])).logits[0] for each in (reader, writer))
            )
        assert np.isfinite(guesses(with_head, 0, 34)).all()


@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(temperature=0.9, seed=5)], ids=["greedy", "seeded"]
)
def test_drafted_tokens_equal_plain_ones_with_rejections_at_every_position(opened, files, sampling):
    with opened(*files) as runtime:
        options = {"limit": 60, "sampling": sampling, "cold": True}
        plain = answer(runtime, TOKENS[:20], draft=False, **options).tokens
        steps = source_of(runtime).step = Mock(wraps=source_of(runtime).step)
        assert answer(runtime, TOKENS[:20], **options).tokens == plain
        assert steps.called
        right = iter([*range(9)] * 9)
        wrong_end = Insisting(lambda output: [*plain[len(output) :][: next(right)], 1, 1])
        drafted = answer(runtime, TOKENS[:20], lookup=wrong_end, draft_model=False, **options)
        assert drafted.tokens == plain
        assert drafted.stats.accepted > len(plain) // 2


def test_a_good_head_writes_fresh_text_in_few_passes_for_several_slots(opened, standins):
    chain, starts = standin.chain(), (0, 200, 400)
    with opened(standins[0.76], slots=3) as runtime, ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda start: answer(runtime, standin.prompt(start, 0, 8, 16), 100), starts)
        for start, result in zip(starts, results, strict=True):
            assert result.tokens == chain[start + 1 : start + 101]
            assert result.stats.accepted > 33  # lookup alone gets none


def test_a_head_that_was_timed_on_a_busy_machine_runs_again(opened, standins, monkeypatch):
    monkeypatch.setattr(Head, "step_seconds", MEASURED_STEP_SECONDS)
    with opened(standins[0.76]) as runtime:
        source_of(runtime).step_times.add(1000.0)
        assert answer(runtime, standin.prompt(0, 0, 8, 16), 100).stats.accepted > 15


def test_early_misses_do_not_stop_a_head_that_pays_only_a_little(opened, standins, monkeypatch):
    monkeypatch.setattr("echodraft.engine.loading.load_costs", lambda *_: FixedCosts(0.3))
    monkeypatch.setattr(Head, "step_seconds", lambda *_: 0.3)
    for start in range(0, 1200, 200):
        with opened(standins[0.76]) as runtime:
            assert answer(runtime, standin.prompt(start, 0, 8, 16), 100).stats.accepted > 20


@pytest.mark.parametrize("own", [True, False])
def test_dflash_guesses_from_the_rows_of_its_masks(tmp_path, own):
    """With no attention, only the block's first row depends on the text, and that row is no guess."""
    head = tiny.dflash(tmp_path / "head.gguf", {"attn_output": np.zeros((tiny.WIDTH, tiny.WIDTH))})
    with open_model(tiny.qwen35(tmp_path / "model.gguf", mtp=False), head, own=own) as backend:
        found = np.vstack([cold_guesses(backend, length) for length in (10, 20)])
    assert found[0].std() > 0.1
    assert np.allclose(found, found[0], atol=1e-4)


def test_a_head_that_is_always_wrong_is_soon_left_alone(opened, standins):
    with opened(standins[0]) as runtime:
        steps = source_of(runtime).step = Mock(wraps=source_of(runtime).step)
        stats = answer(runtime, standin.prompt(0, 0, 8, 16), 400).stats
    assert 0 < 0.1 * (steps.call_count + stats.drafted) < 0.03 * 400


def test_a_head_drafts_under_a_grammar_and_after_a_cache_hit(opened, standins, tmp_path):
    prompt = standin.prompt(0, 0, 8, 200)
    for cached in (False, True):
        with opened(standins[0.76], cache_dir=tmp_path) as runtime:
            result = answer(runtime, prompt, grammar='root ::= (" w" [0-9]+)+')
        assert result.tokens == standin.chain()[1:41]
        assert (result.stats.cached_tokens > 150, result.stats.accepted > 15) == (cached, True)


def test_a_short_list_has_the_common_tokens_and_each_slots_latest_others(tmp_path):
    with (
        patch.multiple(short_list, COMMON_TOKENS=40, OWN_TOKENS=4),
        open_model(tiny.qwen35(tmp_path / "model.gguf"), True, slots=2) as backend,
    ):
        whole, head = cold_guesses(backend, 20)[0], backend.head
        head.short_lists.set_common(range(100, 300))
        head.short_lists.add(1, [50])
        for noted, forget, own in (
            ([1, 2, 105, 3], False, {1, 2, 3}),
            ([1, 4, 5], False, {1, 3, 4, 5}),
            ([6], True, {6}),
        ):
            if forget:
                head.short_lists.clear(0)
            head.short_lists.add(0, noted)
            logits, tokens = head.step({0: (0, TOKENS[19])})[0]
            assert set(tokens) == {*range(100, 140), *own}
            assert np.array_equal(logits, whole[tokens])
        backend.truncate(0, 0)
        backend.forward(Batch([BatchEntry(0, TOKENS[:16], 1)]))
        head.step({0: (0, TOKENS[16])})
        backend.forward(Batch([BatchEntry(0, TOKENS[16:19], 1)]))  # so few are read by the next step itself
        logits, tokens = head.step({0: (0, TOKENS[19])})[0]
        assert np.array_equal(logits, whole[tokens])


def test_a_request_in_another_script_makes_that_scripts_tokens_likely(tokenizer):
    likely, seen = LikelyTokens(tokenizer), Counter()
    assert set(islice(likely.common(), 2000)) > {*tokenizer.end_tokens, *tokenizer.encode(" the of and")}
    assert likely.suggested_by(tokenizer.encode("Plain words, and one в."), seen) == []
    suggested = tokenizer.decode(likely.suggested_by(tokenizer.encode(" Это не трудно"), seen))
    assert "ж" in suggested
    assert "α" not in suggested
    assert likely.suggested_by(tokenizer.encode(" и снова то же"), seen) == []


def test_the_commands_name_the_head_and_find_its_file(tmp_path):
    model = tiny.qwen35(tmp_path / "Tiny-Q8_0.gguf", mtp=False)
    head, common = (
        tiny.qwen35(tmp_path / "mtp-Tiny-Q8_0.gguf", model=False),
        ("generate", "-p", "Hi", "-n", 2, "-c", 64, "-t", 1, "--no-general-corpus"),
    )
    assert f"Output is exact. Draft head: MTP from {head.name}.\n" in run(*common, "-m", model).stderr
    assert "Draft head" not in run(*common, "-m", model, "--no-head").stderr
    other = tiny.dflash(tmp_path / "other.gguf")
    assert json.loads(run(*common, "-m", model, "-md", other, "--json").stdout)["head"] == "DFlash from other.gguf"
    assert "cannot run alone" in refusal(*common, "-m", head)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-5000])
    return path


@pytest.mark.parametrize(
    ("model", "head", "cause"),
    [
        (tiny.llama, lambda path: tiny.qwen35(path, model=False), "made for a qwen35 model"),
        (tiny.qwen35, lambda path: tiny.qwen35(path, 400, model=False), "it has 400 tokens"),
        (tiny.llama, tiny.assistant, "made for a gemma4 model"),
        (tiny.llama, lambda path: tiny.eagle3(path, target_width=32), "hidden states of 32 numbers"),
        (tiny.llama, lambda path: tiny.eagle3(path, (1, 2, 30)), "reads layers"),
        (tiny.llama, lambda path: cut_off(tiny.dflash(path)), "cut off, damaged"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_its_cause(tmp_path, model, head, cause):
    with pytest.raises(echodraft.EchodraftError, match=cause):
        echodraft.load(model(tmp_path / "model.gguf"), n_ctx=64, draft_model=head(tmp_path / "head.gguf"))


@pytest.mark.parametrize(("inside", "weights"), [(True, NOT_NUMBERS), (False, NOT_NUMBERS), (False, (64, 64))])
def test_a_damaged_head_that_was_only_found_is_left_out_with_one_message(tmp_path, logged, inside, weights):
    spoil = {"nextn.eh_proj": weights}
    model = tiny.qwen35(tmp_path / "Tiny.gguf", mtp=inside, spoil=spoil)
    if not inside:
        tiny.qwen35(tmp_path / "mtp-Tiny.gguf", model=False, spoil=spoil)
    with echodraft.load(model, n_ctx=64, general_corpus=False) as engine:
        assert not engine._runtime.info.head
        assert engine.generate(TOKENS[:5], 3).tokens
    (message,) = (line for line in logged().splitlines() if "head" in line)
    assert "damaged" in message


def test_a_hybrid_draft_model_is_rolled_back_and_reads_nothing_twice(opened, standins):
    with opened(standins[0], draft_model=standins[0.76]) as runtime:
        source_of(runtime).costs.pass_s, backend = 0.05, source_of(runtime).backend
        forward = backend.forward = Mock(wraps=backend.forward)
        result = answer(runtime, standin.prompt(0, 0, 8, 200), 40, sampling=SamplingParams(temperature=2.2, seed=1))
    rows = sum(call.args[0].rows for call in forward.call_args_list)
    assert result.stats.accepted < result.stats.drafted
    assert rows < result.stats.prompt_tokens + 40 + 2 * result.stats.drafted
