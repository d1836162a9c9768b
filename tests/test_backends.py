"""One contract for both back ends, over attention, sliding-window, recurrent and hybrid models."""

import random
from unittest.mock import Mock

import numpy as np
import pytest
from scripted import FixedCosts, Insisting
from tiny_models import KINDS, VOCABULARY, torch_model, write_gguf

from echodraft import EchodraftError
from echodraft.backends.base import Batch, BatchEntry, NoRoom
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.backends.transformers.backend import TransformersBackend
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.generation import Generation
from echodraft.decoding.loop import Decoder
from echodraft.decoding.samplers.sampler import Sampler
from echodraft.decoding.sequences import Sequences
from echodraft.drafting.planner import Planner
from echodraft.drafting.source import DraftInputs

TOKENS = random.Random(0).choices(range(3, VOCABULARY), k=700)


@pytest.fixture(params=[(engine, kind) for engine in ("own", "stock", "transformers") for kind in KINDS], ids="-".join)
def backend(request, tmp_path):
    engine, kind = request.param
    if engine != "transformers":
        path = write_gguf(tmp_path / "tiny.gguf", kind)
        kernels = Kernels(instruction_set=instruction_set() if engine == "own" else None)
        opened = open_llama(EngineConfig(model=path, n_ctx=1024, threads=1, slots=2), kernels=kernels, max_rows=32)
    else:
        opened = TransformersBackend(torch_model(kind), EngineConfig(n_ctx=1024, slots=2), max_rows=32)
    yield opened
    opened.close()


def run_pass(backend, slot, tokens, held=0):
    """Run what the slot lacks of `tokens`, and return the last logits."""
    for at in range(held, len(tokens), backend.max_rows):
        (logits,) = backend.forward(Batch([BatchEntry(slot, tokens[at : at + backend.max_rows], 1)])).logits
    return logits[0].copy()


def fresh(backend, tokens):
    return run_pass(backend, 1, tokens, backend.truncate(1, 0))


def close(a, b):
    return np.abs(a - b).max() < 0.02 * b.std()


def test_logits_after_any_rollback_are_those_of_a_fresh_run(backend):
    history = TOKENS[:20]
    run_pass(backend, 0, history)
    for drafted in range(1, 6):
        for accepted in range(drafted + 1):
            rows = TOKENS[len(history) :][: 1 + accepted] + [7] * (drafted - accepted)
            logits = backend.forward(Batch([BatchEntry(0, rows, len(rows))])).logits[0].copy()
            history = history + rows[: 1 + accepted]
            held = backend.accept(0, range(1 + accepted))
            assert close(logits[accepted], fresh(backend, history))
            assert held >= len(history) - (0 if backend.rewinds else 1 + accepted)
            history = TOKENS[: len(history) + 1]
            assert close(run_pass(backend, 0, history, held), fresh(backend, history))
    assert not close(fresh(backend, [*history[:-2], 9, history[-1]]), fresh(backend, history))  # history does matter


@pytest.mark.parametrize("shared", [30, 400, 697])
def test_an_old_prefix_is_reused_rightly_or_not_at_all(backend, shared):
    run_pass(backend, 0, TOKENS)
    other = [*TOKENS[:shared], 5, 6]
    assert close(run_pass(backend, 0, other, backend.truncate(0, shared)), fresh(backend, other))


def test_sequences_share_a_pass(backend):
    first, second = (
        rows.copy()
        for rows in backend.forward(Batch([BatchEntry(0, TOKENS[:9], 2), BatchEntry(1, TOKENS[9:13], 1)])).logits
    )
    assert close(first[0], fresh(backend, TOKENS[:8]))
    assert close(second[0], fresh(backend, TOKENS[9:13]))


def test_the_loop_gives_plain_output_and_a_token_every_pass(backend, monkeypatch):
    monkeypatch.setattr(backend, "forward", forward := Mock(wraps=backend.forward))

    def generate(drafter):
        planner = Planner(FixedCosts(0.02), 8, rewinds=backend.rewinds)
        backend.truncate(0, 0)
        generation = Generation(
            TOKENS[:12], 40, Sampler(SamplingParams(temperature=1.0, seed=3), []), (), drafter and DraftInputs(drafter)
        )
        decoder = Decoder(Sequences(backend), planner, VOCABULARY)
        decoder.admit(generation)
        steps = 0
        while not generation.done:
            decoder.step([generation])
            steps += 1
        assert steps == forward.call_count
        forward.reset_mock()
        return generation

    answer = generate(None).tokens[12:]
    drafted = generate(Insisting(lambda output: [*answer[len(output) :][: len(output) % 4], 7, 7]))
    assert drafted.tokens[12:] == answer
    assert 0 < drafted.stats.accepted < drafted.stats.drafted


def test_llama_cpp_is_kept_from_aborting(tmp_path):
    backend = open_llama(
        EngineConfig(model=write_gguf(tmp_path / "tiny.gguf", "attention"), n_ctx=256, threads=1), max_rows=16
    )
    with pytest.raises(EchodraftError, match="1 to 16"):
        backend.forward(Batch([BatchEntry(0, TOKENS[:17], 1)]))
    expected = run_pass(backend, 0, TOKENS[:250])
    with pytest.raises(NoRoom):
        backend.forward(Batch([BatchEntry(0, TOKENS[:10], 10)]))
    assert close(run_pass(backend, 0, TOKENS[:250], backend.truncate(0, 249)), expected)


def test_a_tree_is_refused_by_a_back_end_of_chains(backend):
    tree = BatchEntry(0, [5, 6, 7, 8], 4, parents=[-1, 0, 0, 2])
    backend.max_tree_rows = 0
    with pytest.raises(ValueError, match="at most 0 rows"):
        backend.forward(Batch([tree]))
    chain = backend.forward(Batch([BatchEntry(0, [5, 6, 7], 3, parents=[-1, 0, 1])])).logits[0][-1].copy()
    assert close(chain, fresh(backend, [5, 6, 7]))
    with pytest.raises(ValueError, match="no path"):
        backend.accept(0, [0, 2])
