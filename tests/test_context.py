"""The default context and slots, and the settings that change a model."""

import gguf
import numpy as np
import psutil
import pytest
import tiny_families as tiny
from test_state_identity import cold_logits, is_shared, opened

from benchmarks.inputs.shapes import finish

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


def write_adapter(path, seed):
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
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


def test_rope_settings_and_metadata_equal_a_file_that_has_them(tmp_path):
    plain, scaled = tiny.llama(tmp_path / "a.gguf"), tiny.llama(tmp_path / "b.gguf", {"rope.freq_base": 500.0})
    for settings in ({"rope_freq_base": 500}, {"override_kv": {"llama.rope.freq_base": 500.0}}):
        with opened(plain, **settings) as changed, opened(scaled) as expected, opened(plain) as unchanged:
            assert np.array_equal(cold_logits(changed), cold_logits(expected))
            assert not np.array_equal(cold_logits(changed), cold_logits(unchanged))
