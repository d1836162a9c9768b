"""Our kernels inside llama.cpp. tests/native/kernels.cpp tests them by themselves."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import tiny_families as tiny
from gguf import GGMLQuantizationType as Type
from helpers import COPY_PROMPT, EDIT_CHAT, refusal, report, run

import echodraft
from echodraft import _kernels
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama import kernels
from echodraft.backends.llama.kernels import Kernels
from echodraft.backends.llama.opening import open_llama
from echodraft.backends.opening import open_backend
from echodraft.chat.completion import steps_of
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.engine.loading import load_runtime
from random_models.shapes import TransformerShape, requantise, write_model

BEST = _kernels.instruction_sets()[-1]
SMALL = TransformerShape("llama", 2, 256, 512, 4, 2, 64, 301, types=(Type.Q8_0, Type.Q8_0))
K_MIX = (Type.Q4_K, Type.Q6_K)
TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS NVFP4"
TYPES += " IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 Q1_0"
MODELS = {name: replace(SMALL, types=(Type[name],) * 2) for name in TYPES.split()} | {
    "qwen3": replace(SMALL, architecture="qwen3", head_size=128, kv_heads=1, tied=True, types=K_MIX),
    "gemma2": replace(SMALL, architecture="gemma2", tied=True, window=37, kv_heads=4),
    "gemma3": replace(SMALL, architecture="gemma3", layers=6, heads=2, head_size=256, tied=True, window=37),
    "qwen3moe": replace(SMALL, architecture="qwen3moe", feed_forward=256, experts=12, experts_used=3, types=K_MIX),
    "gpt-oss": TransformerShape("gpt-oss", 2, 96, 96, 8, 1, 64, 301, False, 20, 6, 2, SMALL.types, Type.MXFP4),
    "odd widths": TransformerShape("llama", 2, 50, 77, 1, 1, 80, 301, types=(Type.F16, Type.F32)),
}
TOKENS = random.Random(0).choices(range(3, 259), k=330)


@pytest.fixture
def opened(tmp_path):
    backends = []

    def open_one(model, isa=BEST, threads=2, slots=1, n_ctx=512, **settings):
        path = write_model(tmp_path / f"{len(backends)}.gguf", model) if isinstance(model, TransformerShape) else model
        chosen = Kernels(instruction_set=isa, **settings)
        backends.append(
            open_llama(EngineConfig(model=path, n_ctx=n_ctx, threads=threads, slots=slots), kernels=chosen, max_rows=96)
        )
        return backends[-1]

    assert kernels.instruction_set()
    yield open_one
    for backend in backends:
        backend.close()


def read(backend, tokens=TOKENS, step=96):
    backend.truncate(0, 0)
    pieces = (tokens[at : at + step] for at in range(0, len(tokens), step))
    return np.concatenate(
        [backend.forward(Batch([BatchEntry(0, piece, len(piece))])).logits[0].copy() for piece in pieces]
    )


def read_among_others(backend, seed):
    """BatchEntry TOKENS in uneven drafts with wrong ends, while other sequences come and go and scatter its cells."""
    choose, rows, held = random.Random(seed), [], [0] * backend.slots
    while (done := len(rows)) < len(TOKENS):
        right = TOKENS[done : done + choose.choice([1, 1, 2, 3, 5])]
        own = right + [7] * choose.choice([0, 0, 1, 3])
        sizes = {slot: choose.choice([1, len(own), 6]) for slot in range(1, backend.slots) if choose.random() < 0.8}
        entries = [
            BatchEntry(0, own, len(own)),
            *(BatchEntry(slot, choose.sample(TOKENS, n), 1) for slot, n in sizes.items()),
        ]
        rows += list(backend.forward(Batch(entries)).logits[0][: len(right)].copy())
        assert backend.truncate(0, len(rows)) == len(rows)
        for slot, size in sizes.items():
            held[slot] = backend.truncate(slot, held[slot] + size if choose.random() < 0.9 else 0)
    return np.array(rows)


def error(found, expected):
    """The median over rows, since rounding can send a token to another expert."""
    return np.median(np.abs(found - expected).mean(axis=1)) / expected.std()


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_near_stocks_and_the_same_in_any_batch(opened, name):
    ours = opened(MODELS[name])
    expected = read(ours)
    assert ours.exact
    assert error(expected, read(opened(MODELS[name], isa=None))) < 0.04
    assert np.array_equal(read(ours, step=1), expected)
    assert np.array_equal(read_among_others(opened(MODELS[name], threads=3, slots=4), 0), expected)


@pytest.mark.parametrize("name", ["Q4_0", "qwen3moe", "gemma2", "gpt-oss"])
def test_every_instruction_set_and_thread_count_gives_the_reference_bits(opened, name):
    expected = read(opened(MODELS[name], "scalar"), TOKENS[:45])
    for isa, threads in zip(_kernels.instruction_sets()[1:], (1, 7, 64, 5), strict=False):
        assert np.array_equal(read(opened(MODELS[name], isa, threads), TOKENS[:45], 9), expected)


@pytest.mark.parametrize("kv_types", [("bf16", "bf16"), ("q8_0", "q8_0"), ("q8_0", "f16"), ("f32", "f32")])
@pytest.mark.parametrize("shared_kv", [True, False])
def test_other_caches(opened, kv_types, shared_kv):
    ours = opened(MODELS["gemma2"], slots=3, kv_types=kv_types, shared_kv=shared_kv)
    found = read_among_others(ours, 1)
    assert ours.exact
    assert np.array_equal(found, read(ours))
    assert error(found, read(opened(MODELS["gemma2"], isa=None, kv_types=kv_types))) < 0.04


@pytest.mark.parametrize("write", [tiny.qwen35, tiny.mamba2, tiny.alibi])
def test_recurrent_layers_and_alibi_are_exact_with_long_drafts_on_any_instruction_set(opened, tmp_path, write):
    ours = opened(path := write(tmp_path / "model.gguf"), slots=3)
    assert (ours.rewinds, ours.max_draft, ours.exact) == (True, 96, True)
    assert np.array_equal(read_among_others(ours, 2), expected := read(ours))
    assert error(expected, read(opened(path, isa=None))) < 0.01
    for isa in _kernels.instruction_sets()[:-1]:
        assert np.array_equal(read(opened(path, isa, threads=3), TOKENS[:45], 9), expected[:45])


def test_a_hybrid_runs_in_the_smallest_contexts(opened, tmp_path):
    expected = read(opened(path := tiny.qwen35(tmp_path / "model.gguf")), TOKENS[:8])
    for n_ctx in (2, 8):
        assert np.array_equal(read(opened(path, n_ctx=n_ctx, slots=2), TOKENS[:n_ctx]), expected[:n_ctx])
        assert error(read(opened(path, None, n_ctx=n_ctx), TOKENS[:n_ctx]), expected[:n_ctx]) < 0.01


@pytest.mark.parametrize(
    ("shape", "settings", "gap"),
    [
        (replace(SMALL, head_size=72), {}, "attention with heads of 72 over f16 and f16"),
        (SMALL, {"kv_types": ("q4_0", "q4_0")}, "attention with heads of 64 over q4_0 and q4_0"),
    ],
)
def test_what_is_not_covered_is_named_and_left_to_llama_cpp(opened, shape, settings, gap):
    ours = opened(shape, **settings)
    assert (ours.exact, ours.fallback_ops) == (False, [gap])
    assert error(read(ours), read(opened(shape, isa=None, **settings))) < 0.1


def test_exact_probes_only_for_what_is_not_covered(tmp_path, own_cache_folder, logged, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for head_size, probes in ((64, False), (72, True)):
        path = write_model(tmp_path / f"{head_size}.gguf", replace(SMALL, head_size=head_size))
        chosen = open_backend(EngineConfig(model=path, n_ctx=128, exact=True), 259)
        chosen.backend.close()
        assert chosen.exact
        assert ("Probing" in logged()) == probes


def test_a_model_that_would_not_fit_stays_mapped_and_gives_the_same_bits(opened, monkeypatch, logged):
    expected = read(opened(MODELS["qwen3moe"]))
    monkeypatch.setattr(kernels, "free_memory", lambda: 1000)
    mapped = opened(MODELS["qwen3moe"])
    assert "stay mapped" in logged()
    assert mapped.exact
    assert np.array_equal(read(mapped), expected)


def test_the_smallest_context_and_damaged_scales(opened, tmp_path):
    assert np.array_equal(read(opened(SMALL, n_ctx=2), TOKENS[:1]), read(opened(SMALL), TOKENS[:1]))
    path = write_model(tmp_path / "damaged.gguf", MODELS["qwen3moe"])
    data = path.read_bytes()
    path.write_bytes(data[:-200_000] + b"\xff\x7f\x00\x7c" * 50_000)
    with pytest.raises(echodraft.EchodraftError, match="no usable logits"), echodraft.load(path, n_ctx=64) as engine:
        engine.generate([5, 6, 7])


@pytest.mark.parametrize("file_type", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_a_real_model_gives_the_same_logprobs_alone_and_drafted_among_four(model, tmp_path, file_type):
    path = model if file_type == "Q8_0" else requantise(model, tmp_path / "model.gguf", file_type)
    prompts = [COPY_PROMPT, EDIT_CHAT, "1, 2, 3, 4, 1, 2, 3, 4,", "The capital of France"]
    with closing(load_runtime(EngineConfig(model=path, n_ctx=256, slots=4))) as runtime:

        def decode(prompt, draft):
            request = ChatRequest(
                prompt, 24, SamplingParams(temperature=0.3, seed=1), draft=draft, top_logprobs=3, cold=True
            )
            return steps_of(runtime.submit(request).result())

        forward = runtime.decoder.backend.forward = Mock(wraps=runtime.decoder.backend.forward)
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(decode, prompts, [True] * 4))
        assert max(len(call.args[0].entries) for call in forward.call_args_list) >= 3
        for prompt, steps in zip(prompts, together, strict=True):
            assert [step._replace(source="model") for step in steps] == decode(prompt, False)
        assert sum(step.source != "model" for steps in together for step in steps) > 10


def test_other_users_of_llama_cpp_get_our_kernels_only_if_they_ask(tmp_path):
    path = write_model(tmp_path / "model.gguf", MODELS["Q4_0"])
    script = f"""
import json, llama_cpp
def logits():
    llama = llama_cpp.Llama({str(path)!r}, flash_attn=True, logits_all=True, verbose=False)
    llama.eval({TOKENS[:20]})
    return llama.scores[:20].tolist()
before = logits()
from echodraft.integrations.llama_cpp import own_kernels
with own_kernels():
    asked = logits()
print(json.dumps([before, asked, logits()]))
"""
    before, asked, after = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert before == after != asked
    with closing(open_backend(EngineConfig(model=path), 301).backend) as ours:
        assert read(ours, TOKENS[:20]).tolist() == asked


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ("llama_cpp.__version__ = '0.3.39'", "this is 0.3.39"),
        (
            "_kernels.install = lambda _, install=_kernels.install: install(ctypes.CDLL('libm.so.6')._handle)",
            "lacks ggml_",
        ),
        ("_kernels.passes_self_test = lambda _: False", "self-test"),
    ],
)
def test_on_a_mismatch_it_says_so_once_and_uses_stock(tmp_path, spoil, cause):
    path = write_model(tmp_path / "model.gguf", SMALL)
    script = f"""
import ctypes, echodraft, llama_cpp
from echodraft import _kernels
{spoil}
for _ in range(2):
    with echodraft.load({str(path)!r}, n_ctx=64) as engine:
        print(engine._runtime.info.own_kernels, len(engine.generate([5, 6], max_tokens=2).tokens))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "2"] * 2, done.stderr
    assert done.stderr.count(cause) == 1


def test_on_arm_too_our_kernels_run_with_no_race_against_llama_cpps(tmp_path, monkeypatch):
    opening = Mock()
    monkeypatch.setattr(kernels, "instruction_set", lambda: "neon")
    monkeypatch.setattr("echodraft.backends.llama.opening.open_llama", opening)
    assert open_backend(EngineConfig(model=write_model(tmp_path / "model.gguf", SMALL)), 301).own_kernels
    assert [call.args[1].instruction_set for call in opening.call_args_list] == ["neon"]


def test_commands_say_which_kernels_run(tmp_path):
    common = ("generate", "-m", write_model(tmp_path / "model.gguf", SMALL), "-p", "Hi", "-n", 2, "-c", 64)
    assert f"Kernels: echodraft's for {BEST}, f16 KV cache. Output is exact.\n" in run(*common).stderr
    assert "Output is not exact" in run(*common, "--kernels", "stock").stderr
    forced = report(*common, "-ctk", "q8_0", "-ctv", "bf16", env=os.environ | {"ECHODRAFT_ISA": "scalar"})
    assert (forced["kernels"], forced["exact"]) == ("echodraft's for scalar, q8_0 and bf16 KV cache", True)
    assert "runs only scalar" in refusal(*common, env=os.environ | {"ECHODRAFT_ISA": "mmx"})
    assert "'auto' or 'stock'" in refusal(*common, "--kernels", "fast")
    assert "(-ctv): it must be 'f32'" in refusal(*common, "-ctv", "q9")
