import json

import numpy as np
import pytest
import tiny_families as tiny
from on_device import answer, bits, device, load, tokens  # noqa: F401
from scripted import FixedCosts
from test_heads import open_model, source_of

from echodraft.backends.base import OUTPUT_STATES, Batch, BatchEntry


@pytest.fixture
def free_rows(monkeypatch):
    """A random head is seldom right, so at measured costs the noise would decide whether it drafts."""
    monkeypatch.setattr("echodraft.engine.loading.load_costs", lambda *_: FixedCosts(1e-6))
    monkeypatch.setattr("echodraft.engine.runtime.save_costs", lambda *_: None)


def by_token(scores):
    """A device may list a head's few candidates in another order."""
    candidates = range(len(scores.logits)) if scores.tokens is None else scores.tokens.tolist()
    return dict(zip(candidates, scores.logits.tolist(), strict=True))


def guesses(model, head, own, **placement):
    """The prompt is long enough for the head to fill its cache in passes that give no logits."""
    with open_model(model, head, own=own, **placement) as sequences:
        sequences.forward(Batch([BatchEntry(0, tokens(100), 1)]))
        return [by_token(sequences.head.step({0: (place, 9)})[0]) for place in range(3)]


@pytest.mark.parametrize("placement", [{}, {"gpu_layers": 2}, {"draft_gpu_layers": 0}], ids=str)
@pytest.mark.parametrize("kind", tiny.HEADS)
def test_a_head_guesses_as_it_does_on_the_cpu_under_stock_kernels(tmp_path, kind, placement):
    files = tiny.with_head(tmp_path, kind)
    on_cpu, on_device = guesses(*files, own=False, gpu_layers=0), guesses(*files, own=True, **placement)
    tolerance = 0.05 * np.std([list(place.values()) for place in on_cpu])
    for expected, found in zip(on_cpu, on_device, strict=True):
        shared = expected.keys() & found.keys()
        assert len(shared) >= len(expected) - 1
        assert max(abs(found[token] - expected[token]) for token in shared) < tolerance
        if found.keys() != expected.keys():  # a near tie for the last candidate, on which later places depend
            break


@pytest.mark.parametrize("kind", tiny.HEADS)
def test_a_head_changes_no_bit(tmp_path, kind, monkeypatch, free_rows):
    monkeypatch.setattr("echodraft.drafting.heads.base.Head.step_seconds", lambda *_: 0.0)
    model, head = tiny.with_head(tmp_path, kind)
    with load(model, draft_model=None if head is True else head) as engine:
        plain, drafted = (answer(engine, tokens(90), draft=on) for on in (False, True))
        assert engine._runtime.info.head
    assert bits(drafted) == bits(plain)
    assert drafted.stats.drafted


@pytest.mark.parametrize("own_head", [False, True])
def test_a_head_is_learned_on_the_device_and_changes_no_bit(tmp_path, command, monkeypatch, free_rows, own_head):
    monkeypatch.setattr("echodraft.drafting.learned.source.LearnedHead.step_seconds", 0.0)
    model = tiny.qwen35(tmp_path / "model.gguf") if own_head else tiny.llama(tmp_path / "model.gguf")
    quickly = ["--minutes", 0.15, "-np", 2, "-c", 384, "-t", 1, "--chat-template", "chatml", "--no-general-corpus"]
    done = command("learn", "-m", model, *quickly, "-o", "head.safetensors", "--json")
    assert done.exit_code == 0, done.said
    assert json.loads(done.stdout)["learned_tokens"]
    with load(model, draft_model=tmp_path / "head.safetensors") as engine:
        plain, drafted = (answer(engine, tokens(90), draft=on) for on in (False, True))
        backend = engine._runtime.decoder.backend
        (logits,), (hidden,) = backend.forward(Batch([BatchEntry(0, tokens(3), 2)]))
        matrix = backend.context.model.token_matrices.output.floats()
        assert np.abs(hidden[OUTPUT_STATES] @ matrix.T - logits).max() < 0.02 * logits.std()
    assert bits(drafted) == bits(plain)
    assert drafted.stats.drafted


@pytest.mark.parametrize("layers", [None, 0])
def test_a_draft_model_runs_where_it_is_told_to(tmp_path, layers):
    path = tiny.llama(tmp_path / "model.gguf")
    with load(path, draft_model=path, draft_gpu_layers=layers) as engine:
        assert source_of(engine._runtime).backend.context.model.on_gpu == (layers is None)
        prompt = tokens(20)
        assert bits(answer(engine, prompt)) == bits(answer(engine, prompt, draft=False))
