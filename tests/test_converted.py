"""Hybrid models as users get them: written by transformers, and converted by llama.cpp."""

import os
import subprocess
import sys

import convert_checkpoints
import numpy as np
import pytest
from helpers import ROOT
from llama_sources import llama_sources
from test_schedules import open_model

from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.rollback import Replay

DRAFTS = 9  # more than llama.cpp can take back


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    for path, text in llama_sources(r"(conversion|gguf-py/gguf)/.*\.py").items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text)
    # The converter needs a newer `gguf` than the one in this process.
    paths = os.pathsep.join(map(str, [folder, folder / "gguf-py", ROOT]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, convert_checkpoints.__file__, folder], env=environment, check=True)
    return folder


@pytest.fixture(scope="module", params=convert_checkpoints.FAMILIES)
def converted(request, folder):
    with np.load(folder / f"{request.param}.npz") as saved:
        tokens, logits = saved["tokens"].tolist(), saved["logits"]
    with open_model(folder / f"{request.param}.gguf", "own") as backend:
        plain = np.concatenate(
            [backend.forward(Batch([BatchEntry(0, [token], 1)])).logits[0].copy() for token in tokens]
        )
        yield backend, tokens, plain, logits


def test_logits_agree_with_transformers(converted):
    _, _, plain, expected = converted
    assert np.abs(plain - expected).max() < 0.01 * expected.std()  # the KV cache has 16 bits


def test_our_kernels_hold_the_state_and_are_exact(converted):
    backend = converted[0]
    assert backend.exact, backend.fallback_ops
    assert isinstance(backend._rollback, Replay)


def test_drafted_rows_equal_plain_ones_with_a_rejection_at_every_position(converted):
    backend, tokens, plain, _ = converted
    start = backend.truncate(0, 0)
    for accepted in range(DRAFTS + 1):
        end = start + 1 + accepted
        wrong = [token - 1 for token in tokens[end : start + 1 + DRAFTS]]
        (logits,) = backend.forward(Batch([BatchEntry(0, tokens[start:end] + wrong, 1 + DRAFTS)])).logits
        assert np.array_equal(logits[: 1 + accepted], plain[start:end])
        assert backend.truncate(0, end) == end
        start = end
    (logits,) = backend.forward(Batch([BatchEntry(0, tokens[start:], 1)])).logits
    assert np.array_equal(logits[0], plain[-1])
