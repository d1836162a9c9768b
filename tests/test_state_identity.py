"""Saved state is keyed by all that shapes it, and a model that changes under us is noticed."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import tiny_families as tiny

import echodraft
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama import kernels
from echodraft.backends.opening import open_backend
from echodraft.config.engine import EngineConfig
from echodraft.config.model import Fitting, Placement

TOKENS = random.Random(0).choices(range(3, 259), k=100)
CHANGES = {
    "n_ctx": 1024,
    "threads": 2,
    "gpu_layers": 0,
    "slots": 3,
    "exact": True,
    "kernels": "stock",
    "flash_attn": "off",
    "cache_type_k": "q8_0",
    "cache_type_v": "bf16",
    "head": False,
    "batch_threads": 2,
    "devices": ["none"],
    "split_mode": "row",
    "tensor_split": [1, 1],
    "main_gpu": 1,
    "override_tensor": ["ffn_.*=CPU"],
    "cpu_moe": True,
    "n_cpu_moe": 1,
    "n_cpu_ffn": 1,
    "kv_offload": False,
    "op_offload": False,
    "draft_gpu_layers": 0,
    "ubatch_size": 64,
    "rope_scaling_type": "yarn",
    "rope_freq_base": 500,
    "rope_freq_scale": 0.5,
    "yarn_orig_ctx": 128,
    "yarn_ext_factor": 0.5,
    "yarn_attn_factor": 0.9,
    "yarn_beta_slow": 2,
    "yarn_beta_fast": 16,
    "override_kv": {"general.name": "other"},
}
# These only decide which tokens a pass gets.
ABOVE_THE_BACK_END = """draft_model rule max_draft general_corpus static dynamic cache_ram cache_dir cache_dir_size
    chat_template chat_template_file chat_format"""
MODELS = {"LongRoPE": tiny.long_rope, "sliding": tiny.gemma4, "hybrid": tiny.qwen35}


def opened(path, **settings):
    return closing(
        open_backend(
            EngineConfig(model=path, **{"n_ctx": 256, "threads": 1, "slots": 1} | settings), tiny.VOCABULARY
        ).backend
    )


def cold_logits(backend):
    backend.truncate(0, 0)
    backend.forward(Batch([BatchEntry(0, TOKENS[:-1], 0)]))
    return backend.forward(Batch([BatchEntry(0, TOKENS[-1:], 1)])).logits[0].copy()


def is_shared(writer, reader):
    """Tell whether the reader would use the writer's state, and check the logits if so."""
    if writer.state_identity != reader.state_identity:
        return False
    writer.forward(Batch([BatchEntry(0, TOKENS[:-1], 0)]))
    expected = cold_logits(reader)
    if not reader.restore(0, writer.save(0)):
        return False
    assert np.array_equal(reader.forward(Batch([BatchEntry(0, TOKENS[-1:], 1)])).logits[0], expected)
    return True


def test_every_setting_is_tried():
    others = *ABOVE_THE_BACK_END.split(), *Fitting.model_fields  # fitting only chooses values for the rest
    assert EngineConfig.model_fields.keys() == {"model", "backend", "lora", *CHANGES, *others}


@pytest.mark.parametrize("name", MODELS)
def test_after_a_setting_changes_a_saved_state_gives_cold_bits_or_is_not_used(tmp_path, name):
    path, shared = MODELS[name](tmp_path / "model.gguf"), set()
    for setting, value in CHANGES.items():
        with opened(path) as writer, opened(path, **{setting: value}) as reader:
            shared |= {setting} if is_shared(writer, reader) else set()
    sizes = () if name == "LongRoPE" else ("n_ctx", "slots")
    assert shared == {"threads", "batch_threads", "exact", "head", *Placement.model_fields, *sizes}


def test_a_state_outlives_a_lack_of_memory_and_a_move_but_not_other_weights(tmp_path, monkeypatch):
    path = tiny.llama(tmp_path / "model.gguf")
    times, moved = (path.stat().st_atime_ns, path.stat().st_mtime_ns), shutil.copy(path, tmp_path / "moved.gguf")
    with opened(path) as writer:
        monkeypatch.setattr(kernels, "free_memory", lambda: 1000)
        with opened(moved) as reader:
            assert is_shared(writer, reader)
        identity = writer.state_identity
    os.utime(tiny.llama(path, seed=1), ns=times)
    with opened(path) as other:
        assert other.state_identity != identity


def test_slots_do_not_change_the_factors_of_longrope(tmp_path):
    path = tiny.long_rope(tmp_path / "model.gguf")
    with opened(path) as one, opened(path, slots=2) as two, opened(path, n_ctx=512) as long:
        assert np.array_equal(cold_logits(two), cold_logits(one))
        assert not np.array_equal(cold_logits(long), cold_logits(one))


@pytest.mark.parametrize("change", ["copy", "copy with its times", "empty", "move", "link and mode"])
def test_a_changed_file_gives_the_old_answer_or_an_error(tmp_path, change):
    path, other = tiny.llama(tmp_path / "model.gguf"), tiny.llama(tmp_path / "other.gguf", seed=1)
    shutil.copystat(path, other)
    with echodraft.load(path, n_ctx=128, general_corpus=False) as engine:
        before = engine.generate(TOKENS[:9], 8).tokens
        {
            "copy": lambda: shutil.copy(other, path),
            "copy with its times": lambda: shutil.copy2(other, path),
            "empty": lambda: path.write_bytes(b""),
            "move": lambda: other.replace(path),
            "link and mode": lambda: ((tmp_path / "link").hardlink_to(path), path.chmod(0o400)),
        }[change]()
        if change in ("move", "link and mode"):
            assert engine.generate(TOKENS[:9], 8).tokens == before
        else:
            with pytest.raises(echodraft.EchodraftError, match="was changed while in use"):
                engine.generate(TOKENS[:9], 8)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
@pytest.mark.parametrize("chosen", ["auto", "stock"])
def test_a_file_that_is_emptied_in_the_middle_of_a_pass_does_not_kill_the_process(tmp_path, chosen):
    script = f"""
import echodraft, os
from echodraft.backends.llama import api
path, decode = {str(tiny.llama(tmp_path / "model.gguf"))!r}, api.llama_decode
with echodraft.load(path, n_ctx=64, kernels={chosen!r}, general_corpus=False) as engine:
    api.llama_decode = lambda *given: os.truncate(path, 0) or decode(*given)
    try:
        engine.generate([5, 6], 2)
    except echodraft.EchodraftError as error:
        print(error)
"""
    assert b"was changed while in use" in subprocess.check_output([sys.executable, "-c", script])
