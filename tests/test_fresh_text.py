"""Guessing where nothing can be copied: the general corpus, the sampler's noise and a draft model."""

import json
import random
from importlib import resources

import numpy as np
import pytest
from helpers import refusal, report
from scripted import SIZE, Rig, ScriptedBackend, noise, repeats, says
from tiny_models import write_gguf

import echodraft
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.samplers.noise import GumbelNoise
from echodraft.drafting.general import FILE_NAME
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.ngram_files.storage import open_cache
from echodraft.drafting.rules import KnownNoise

FLAT = echodraft._core.CostCurve([1 + 0.02 * k for k in range(9)])
TEXT = bytes(random.Random(0).choices(range(33, 127), k=300))


def test_the_general_corpus_drafts_ordinary_english_unless_it_is_off(model, tokenizer):
    prompt, following = tokenizer.encode("On the other"), tokenizer.encode(" hand")
    assert echodraft.Drafter(model=model).start(prompt).draft(1) == following
    for options in ({"general": False}, {"rule": "classic"}):
        assert Lookup(tokenizer=tokenizer, **options).start(prompt).draft(FLAT, 1) == []
    assert len(resources.files("echodraft.drafting").joinpath(FILE_NAME).read_bytes()) <= 3_000_000


def test_a_pattern_is_followed_past_the_token_that_changes():
    rows = [token for number in range(100, 104) for token in (1, 2, 3, number, 4, 5)]
    request = Lookup().start([*rows, 1, 2, 3, 104])
    assert request.propose(FLAT, 2).tokens == [4, 5]
    assert len(request._state.candidates()[0]) == 1  # no match and no cursor could have voted


def test_the_drafter_works_out_the_samplers_own_noise():
    sampler, logits = GumbelNoise(0), np.full(1000, -50, np.float32)
    logits[[3, 255, 256, 700, 999]] = 0
    for position in range(200):
        request = Lookup().start([1])
        request.set_noise(KnownNoise(sampler.key, 0.7, position))
        request.add_draft_logits([], logits)
        assert request.propose(FLAT, 1).tokens == [sampler.winner(position, logits / 0.7)]


def test_known_noise_picks_among_candidates_and_changes_no_token():
    row = np.full(SIZE, -np.inf, np.float32)
    row[:2] = 0
    options = {"max_tokens": 1000, "sampling": SamplingParams(temperature=1, seed=7)}
    plain, drafted = (Rig(lambda _: row, slope=0.1).run([0], how, **options) for how in (None, "own"))
    assert drafted.tokens == plain.tokens
    assert drafted.stats.accepted > 0.7 * drafted.stats.drafted > 300  # without the noise, half of first guesses hold


def small_model(logits, pass_s, **settings):
    backend = ScriptedBackend(logits, **settings)
    backend.pass_s = pass_s
    return backend


def confident(history):
    row = noise(history)
    row[128:] = -30
    row[row.argmax()] += 6
    return row


@pytest.mark.parametrize(
    ("target", "draft", "pass_s", "runs", "gains"),
    [
        (confident, confident, 0.1, True, True),
        (confident, confident, 1.0, False, False),  # too slow
        (confident, lambda history: confident([0, *history]), 0.2, False, False),  # always wrong
        (says(TEXT, TEXT), confident, 0.1, False, True),  # lookup is sure
    ],
)
def test_the_draft_model_runs_only_where_it_pays(target, draft, pass_s, runs, gains):
    backend = small_model(draft, pass_s)
    result = Rig(target, slope=0.1, draft_model=backend).run(TEXT, max_tokens=300)
    assert result.tokens == Rig(target).run(TEXT, None, max_tokens=300).tokens
    assert (len(backend.passes) > 100, result.stats.accepted > 150) == (runs, gains)


@pytest.mark.parametrize("settings", [{}, {"rewinds": False}, {"max_rows": 4}])
def test_a_draft_model_serves_a_batch(settings):
    backend = small_model(repeats, 0.05, slots=3, **settings)
    rig, sampling = Rig(repeats, slots=3, draft_model=backend), SamplingParams(temperature=0.8, seed=1)
    prompts = [list(TEXT[start : start + 20]) for start in (0, 20, 40)]
    running = [rig.admit(prompt, max_tokens=60, sampling=sampling) for prompt in prompts]
    while rig.step():
        pass
    for prompt, generation in zip(prompts, running, strict=True):
        assert generation.tokens[20:] == Rig(repeats).run(prompt, None, max_tokens=60, sampling=sampling).tokens
        assert generation.stats.accepted > 25
    assert max(map(len, backend.passes)) > 1


def test_a_draft_models_kv_cache_is_reused_only_by_its_owner():
    rig, read = Rig(confident, draft_model=(backend := small_model(confident, 0.01))), []
    for owner in "aab":
        backend.passes.clear()
        rig.run(TEXT, Lookup(), owner=owner, max_tokens=20)
        read.append(len(backend.passes[0][0].tokens) >= len(TEXT))
    assert read == [True, False, True]


def test_bench_shows_lookup_the_draft_model_and_both(model, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "Ice is slippery because", "workload": "floor"}))
    found = report("bench", "-m", model, "-md", model, "-c", 256, "-n", 8, "-f", tmp_path / "p.jsonl")
    assert list(found["workloads"]["floor"]["modes"]) == ["stock", "plain", "lookup-only", "model-only", "drafted"]


def test_a_draft_model_with_another_vocabulary_is_refused_by_name(model, tmp_path):
    other = write_gguf(tmp_path / "other.gguf", "attention")
    assert "other.gguf has another vocabulary" in refusal("generate", "-m", model, "-md", other, "-p", "Hi")


def test_a_corpus_is_generated_and_an_interrupted_run_goes_on(model, tmp_path):
    command = (
        "cache",
        "generate",
        "-m",
        model,
        "-o",
        tmp_path / "own.edc",
        "-n",
        12,
        "-c",
        256,
        "-np",
        4,
        "--limit",
        5,
    )
    assert report(*command)["answers"] == 6  # with one follow-up
    whole, answers = (tmp_path / "own.edc").read_bytes(), tmp_path / "own.edc.answers.jsonl"
    lines = answers.read_bytes().splitlines(keepends=True)
    answers.write_bytes(b"".join(lines[:2]) + lines[2][:30])
    report(*command)
    assert sorted(answers.read_bytes().splitlines(keepends=True)) == sorted(lines)
    assert (tmp_path / "own.edc").read_bytes() == whole
    assert [table.order for table in open_cache(tmp_path / "own.edc").tables] == [2, 4, 8]
    assert "holds the answers of" in refusal(*command[:3], "other/model", *command[4:])
