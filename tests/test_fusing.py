"""Whole layers as our jobs: how often threads meet, what is left to ggml, and the same logits on every platform."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import same_logits
import tiny_families as tiny

from echodraft import _kernels
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from random_models.shapes import TransformerShape, write_model

DENSE = TransformerShape("llama", 2, 256, 512, 8, 4, 64, 301)


def opened(path, kernels="best", threads=2, **settings):
    chosen = Kernels(instruction_set=instruction_set() if kernels == "best" else kernels)
    return closing(open_llama(EngineConfig(model=path, n_ctx=512, threads=threads, slots=1, **settings), chosen))


def logits_of(backend, tokens):
    backend.truncate(0, 0)
    return backend.forward(Batch([BatchEntry(0, tokens, len(tokens))])).logits[0].copy()


def steps_of(path, rows):
    with opened(path) as backend:
        backend.context.hook.start_timing()
        logits_of(backend, [5] * rows)
        return backend.context.hook.stop_timing()


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    ("shape", "most"),
    [
        (DENSE, 5),
        (replace(DENSE, architecture="qwen3"), 5),
        (replace(DENSE, architecture="gemma3", tied=True, window=37), 7),
        (replace(DENSE, architecture="qwen3moe", feed_forward=256, experts=12, experts_used=3), 8),
    ],
    ids=lambda value: getattr(value, "architecture", None),
)
def test_threads_meet_only_a_few_times_in_a_layer(tmp_path, shape, most, rows):
    few, more = (steps_of(write_model(tmp_path / f"{n}.gguf", replace(shape, layers=n)), rows) for n in (2, 4))
    assert sum(step[1] for step in more) - sum(step[1] for step in few) <= 2 * most
    assert [ops for ops, *_ in more if ops.startswith("ggml")] == ["ggml: GET_ROWS"]


@pytest.mark.parametrize("kernels", _kernels.instruction_sets())
def test_the_logits_have_the_hash_that_every_platform_gives(tmp_path, kernels):
    assert instruction_set()
    found = []
    for path in same_logits.write_models(tmp_path):
        with opened(path, kernels) as backend:
            found.append(logits_of(backend, same_logits.TOKENS))
    assert same_logits.hash_of(found) == same_logits.HASH


YARN = {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 64}


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (tiny.llama, {"rope_freq_base": 50.0}),
        (tiny.llama, {"rope_scaling_type": "linear", "rope_freq_scale": 0.25}),
        (tiny.llama, YARN),
        (tiny.llama, YARN | {"yarn_beta_fast": 4.0, "yarn_attn_factor": 1.5}),
        (tiny.long_rope, {}),
        (tiny.qwen35, YARN),
    ],
)
def test_each_kind_of_rope_turns_as_llama_cpp_does(tmp_path, write, settings):
    path, tokens = write(tmp_path / "model.gguf"), same_logits.TOKENS * 5
    with opened(path, **settings) as ours, opened(path, None, **settings) as stock:
        found, expected = logits_of(ours, tokens), logits_of(stock, tokens)
    assert np.abs(found - expected).mean() < 0.002 * expected.std()


def test_no_tuning_changes_a_bit(tmp_path):
    shape = replace(DENSE, architecture="qwen3moe", feed_forward=256, experts=4, experts_used=2)
    trials = [
        ((streams, 512 * streams, streams % 3), (5 - streams, 0, 1), batch_bytes, private_inputs)
        for streams in (1, 2, 3, 4)
        for batch_bytes in (0, 1 << 20)
        for private_inputs in (0, 1 << 20)
    ]
    with opened(write_model(tmp_path / "model.gguf", shape), threads=3) as backend:
        tokens = same_logits.TOKENS * 2
        expected = logits_of(backend, tokens)
        backend.context.hook.start_timing(trials)
        for rows in (1, 2, 5, 80) * 5:
            assert np.array_equal(logits_of(backend, tokens[:rows]), expected[:rows])
        assert {step[2] for step in backend.context.hook.stop_timing()} == {None, *range(len(trials))}
