"""The default context and slots, and the settings that change a model."""

import gguf
import numpy as np
import psutil
import pytest
import tiny_families as tiny
from test_state_identity import cold_logits, is_shared, opened

import echodraft
from echodraft.backends.llama import load_params
from echodraft.config.engine import EngineConfig
from random_models.shapes import finish

LONG = {"context_length": 262_144}
TOKEN_BYTES = 4 * 2 * 2 * tiny.HEAD + 12  # four layers of keys and values in 16 bits, and a cell's position


@pytest.mark.parametrize(
    ("fitting", "settings", "size"),
    [
        (10**7, {}, (262_144, 4)),
        (100_000, {}, (32_768, 3)),
        (100_000, {"slots": 1}, (98_304, 1)),
        (100_000, {"n_ctx": 40_000}, (40_000, 2)),
        (100, {}, (8192, 1)),
        (100, {"n_ctx": 0}, (262_144, 1)),
        (10**7, {"kernels": "stock"}, (32_768, 1)),
    ],
)
def test_the_context_is_the_models_own_as_far_as_memory_holds_it(tmp_path, monkeypatch, fitting, settings, size):
    monkeypatch.setattr("echodraft.backends.sizing.free_memory", lambda: fitting * TOKEN_BYTES / 0.7 + 999)
    with opened(tiny.llama(tmp_path / "model.gguf", LONG), **{"n_ctx": None, "slots": None} | settings) as backend:
        assert (backend.n_ctx, backend.slots) == size


@pytest.mark.parametrize("free_mib", [40, 300, 600])
@pytest.mark.parametrize("settings", [{}, {"slots": 2}, {"n_ctx": 50_000, "slots": 1}, {"cache_ram": 16}], ids=str)
def test_the_kv_cache_and_the_prompt_cache_share_one_budget(tmp_path, monkeypatch, free_mib, settings):
    monkeypatch.setattr("echodraft.backends.sizing.free_memory", lambda: free_mib << 20)
    path = tiny.llama(tmp_path / "model.gguf", LONG)
    with echodraft.load(path, threads=1, general_corpus=False, **settings) as engine:
        backend, for_prompts = engine._runtime.decoder.backend, engine._runtime.decoder.prompts.ram.limit
        assert for_prompts > 0
        assert backend.n_ctx * backend.slots * TOKEN_BYTES + for_prompts <= 0.9 * (free_mib << 20)


def test_a_draft_models_cache_is_in_the_budget_and_the_user_is_told_when_nothing_is_left(tmp_path, monkeypatch, logged):
    monkeypatch.setattr("echodraft.backends.sizing.free_memory", lambda: 40 << 20)
    path = tiny.llama(tmp_path / "model.gguf", LONG)
    with echodraft.load(path, 50_000, slots=1, threads=1, general_corpus=False, draft_model=path) as engine:
        assert engine._runtime.decoder.prompts.ram.limit == 0
    assert "the prompt cache gets none" in logged()


def test_a_long_context_takes_no_memory_until_it_is_used(tmp_path):
    sizes = {"attention.key_length": 512, "attention.value_length": 512}
    wide = {"attn_q": (1024, 64), "attn_k": (512, 64), "attn_v": (512, 64), "attn_output": (64, 1024)}
    layer = tiny._NORMS | tiny._FEED_FORWARD | wide
    path, before = tiny.write(tmp_path / "m.gguf", "llama", LONG | sizes, tiny._ends(), [layer] * 2), _resident()
    with opened(path, n_ctx=0) as long, opened(path) as short:
        assert np.array_equal(cold_logits(long), cold_logits(short))
        assert _resident() - before < 0.1 * 262_144 * 4096


def _resident():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize(("original", "long"), [(4096, True), (16_384, False)])
def test_free_memory_has_no_say_in_longropes_factors(tmp_path, monkeypatch, original, long):
    path = tiny.long_rope(tmp_path / "model.gguf", original, LONG)
    with opened(path, n_ctx=original + 256 * long) as expected:
        for free in (0, 10**10):
            monkeypatch.setattr("echodraft.backends.sizing.free_memory", lambda free=free: free)
            with opened(path, n_ctx=None, slots=None) as backend:
                assert np.array_equal(cold_logits(backend), cold_logits(expected))


def write_adapter(path, seed, invocation=()):
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    if invocation:
        kinds = gguf.GGUFValueType
        writer.add_key_value("adapter.alora.invocation_tokens", invocation, kinds.ARRAY, kinds.UINT32)
    for name, shape in {"a": (8, tiny.WIDTH), "b": (tiny.HEAD, 8)}.items():
        writer.add_tensor(f"blk.0.attn_v.weight.lora_{name}", random.standard_normal(shape, np.float32) / 4)
    finish(writer)
    return path


def test_an_adapter_gives_llama_cpps_logits_stays_exact_and_keys_the_state(tmp_path):
    path, adapter = tiny.llama(tmp_path / "model.gguf"), write_adapter(tmp_path / "a.gguf", 0)
    with opened(path) as bare, opened(path, lora=adapter) as ours, opened(path, lora=adapter, kernels="stock") as stock:
        assert ours.exact and not is_shared(bare, ours)
        assert (
            abs(cold_logits(ours) - cold_logits(stock)).max() < 0.1 * abs(cold_logits(ours) - cold_logits(bare)).max()
        )
        with opened(path, lora=[(adapter, 0)]) as off, opened(path, lora=write_adapter(adapter, 1)) as other:
            assert np.array_equal(cold_logits(off), cold_logits(bare)) and not is_shared(ours, other)


def test_an_activated_adapter_is_refused(tmp_path):
    path, adapter = tiny.llama(tmp_path / "model.gguf"), write_adapter(tmp_path / "a.gguf", 0, invocation=[5, 6])
    with pytest.raises(echodraft.EchodraftError, match="activated LoRA"):
        opened(path, lora=adapter)


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_flash_attention_can_be_turned_off_and_the_output_is_then_not_called_exact(tmp_path, kernels):
    path = tiny.llama(tmp_path / "model.gguf")
    with opened(path, kernels=kernels, flash_attn="on") as on, opened(path, kernels=kernels, flash_attn=False) as off:
        assert (on.exact, off.exact) == (kernels == "auto", False)
        assert 0 < abs(cold_logits(on) - cold_logits(off)).max() < 0.05
    with pytest.raises(echodraft.EchodraftError, match=r"requires flash_attn.*-fa"):
        opened(path, kernels=kernels, flash_attn="off", cache_type_v="q8_0")


@pytest.mark.parametrize(
    ("settings", "on_gpu"),
    [({"main_gpu": -1, "split_mode": "none"}, False), ({"main_gpu": -1}, True), ({"gpu_layers": "-3"}, True)],
)
def test_a_negative_main_gpu_means_no_gpu_only_where_one_would_be_used_alone(monkeypatch, settings, on_gpu):
    monkeypatch.setattr(load_params.api, "llama_supports_gpu_offload", lambda: True)
    assert load_params.uses_gpu(EngineConfig(**settings)) == on_gpu


def test_an_override_that_llama_cpp_would_skip_is_not_passed_over_in_silence(tmp_path, logged):
    path = tiny.llama(tmp_path / "model.gguf")
    with pytest.raises(echodraft.EchodraftError, match="freq_base must be of the type float, not int"):
        opened(path, override_kv={"llama.rope.freq_base": 500})
    with opened(path, override_kv={"llama.rope.base": 500.0, "tokenizer.ggml.add_bos_token": False}):
        said = logged()
    assert "no key llama.rope.base" in said
    assert "add_bos_token" not in said


def test_rope_settings_and_metadata_equal_a_file_that_has_them(tmp_path):
    plain, scaled = tiny.llama(tmp_path / "a.gguf"), tiny.llama(tmp_path / "b.gguf", {"rope.freq_base": 500.0})
    for settings in ({"rope_freq_base": 500}, {"override_kv": {"llama.rope.freq_base": 500.0}}):
        with opened(plain, **settings) as changed, opened(scaled) as expected, opened(plain) as unchanged:
            assert np.array_equal(cold_logits(changed), cold_logits(expected))
            assert not np.array_equal(cold_logits(changed), cold_logits(unchanged))
