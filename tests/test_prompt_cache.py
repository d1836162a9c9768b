"""No prompt is read twice, on any kind of memory, and what comes back gives the bits of a fresh reading."""

import os
import random
import threading
from contextlib import closing

import pytest
from scripted import Rig, repeats
from tiny_models import KINDS, VOCABULARY, write_gguf

import echodraft
from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.batching import SHARED_PASS
from echodraft.engine.loading import load_runtime

TURN = 1  # a control token, as between messages


def words(seed, count, highest=VOCABULARY):
    return random.Random(seed).choices(range(3, highest), k=count)


SYSTEM, DOCUMENT = [TURN, *words(0, 600)], [TURN, *words(1, 900)]


def opened(path, slots=1, **cache):
    runtime = load_runtime(EngineConfig(model=path, n_ctx=2048, threads=1, slots=slots, general_corpus=False, **cache))
    runtime.decoder.planner.costs.seconds = lambda rows, context: 0.01 * rows  # or reading would beat copying
    return closing(runtime)


def ask(runtime, prompt, owner=None, *, cold=False):
    """Return the tokens reused, the answer, and the bits of every score behind it."""
    request = ChatRequest(
        prompt, 12, SamplingParams(temperature=1.0, seed=1), keeps_scores=True, ignores_end=True, cold=cold
    )
    events = runtime.submit(runtime.prompter.prepare(request, runtime.lookup, owner)).result()
    steps = steps_of(events)
    runtime.decoder.prompts.check_integrity()
    return outcome_of(events).stats.cached_tokens, [step.token for step in steps], [s.scores.tobytes() for s in steps]


@pytest.fixture(params=KINDS)
def tiny(request, tmp_path):
    return write_gguf(tmp_path / "tiny.gguf", request.param)


def check_reuse(runtime, path, prompt, shared):
    reused, *answer = ask(runtime, prompt)
    assert 0.95 * shared < reused < len(prompt)
    with opened(path) as fresh:
        assert answer == list(ask(fresh, prompt)[1:])
    return answer[0]


def test_a_next_turn_a_repeat_and_a_new_question_reuse_the_prompt(tiny):
    first = [*SYSTEM, *DOCUMENT, *words(2, 20), TURN, 5, 6]
    with opened(tiny) as runtime:
        answer = ask(runtime, first)[1]
        check_reuse(runtime, tiny, first, len(first))
        check_reuse(runtime, tiny, [*first[:-2], *answer, TURN, *words(3, 30)], len(first))  # a rewritten opening
        check_reuse(runtime, tiny, [*SYSTEM, *DOCUMENT, *words(4, 25), TURN, 5, 6], len(SYSTEM + DOCUMENT))


def test_a_side_request_does_not_cost_the_only_slot_its_conversation(tiny):
    with opened(tiny) as runtime:
        history = [*SYSTEM, *ask(runtime, SYSTEM)[1]]
        for turn in range(3):
            ask(runtime, words(10 + turn, 70))
            prompt = [*history, TURN, *words(turn, 40)]
            history = prompt + check_reuse(runtime, tiny, prompt, len(history))


@pytest.mark.parametrize("slots", [1, 2])
def test_two_chats_with_one_system_prompt_keep_their_own_turns(tiny, slots):
    with opened(tiny, slots) as runtime:
        chats = [[*SYSTEM, TURN, *words(seed, 200)] for seed in (5, 6)]
        chats[0] += ask(runtime, chats[0])[1]
        chats[1] += check_reuse(runtime, tiny, chats[1], len(SYSTEM))
        for turn in range(4):
            prompt = [*chats[turn % 2], TURN, *words(turn, 50)]
            chats[turn % 2] = prompt + check_reuse(runtime, tiny, prompt, len(chats[turn % 2]))


def test_requests_that_arrive_together_read_their_shared_prefix_once(tiny):
    prompts = [[*DOCUMENT, *words(seed, 10)] for seed in range(3)]
    with opened(tiny, 3) as runtime:
        generations = [runtime.prepare(ChatRequest(prompt, 6, ignores_end=True)).generation for prompt in prompts]
        for generation in generations:
            runtime.decoder.admit(generation)
        while running := [each for each in generations if not each.done]:
            runtime.decoder.step(running)
    assert sorted(each.stats.cached_tokens for each in generations) == [0, len(DOCUMENT), len(DOCUMENT)]
    with opened(tiny) as fresh:
        alone = steps_of(fresh.submit(ChatRequest(prompts[2], 6, ignores_end=True)).result())
    assert generations[2].tokens[len(prompts[2]) :] == [step.token for step in alone]


def test_prompts_outlive_a_restart_for_their_owner_alone(tiny, tmp_path):
    with opened(tiny, cache_dir=tmp_path / "kept") as runtime:
        prompt = [*SYSTEM, *ask(runtime, SYSTEM)[1], TURN, 7]
        ask(runtime, DOCUMENT, "ann")
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "kept").iterdir()} == {0o600}
    with opened(tiny, cache_dir=tmp_path / "kept") as runtime:
        assert ask(runtime, DOCUMENT, "bob")[0] == 0
        assert ask(runtime, DOCUMENT, "ann")[0] > 0.95 * len(DOCUMENT)
        check_reuse(runtime, tiny, prompt, len(prompt))


def test_a_damaged_or_foreign_file_is_ignored_with_a_message(tmp_path, logged):
    model, folder = write_gguf(tmp_path / "tiny.gguf", "hybrid"), tmp_path / "kept"
    with opened(model, cache_dir=folder) as runtime:
        expected = ask(runtime, SYSTEM)[1:]
    (path,) = folder.iterdir()
    whole, dice, said = path.read_bytes(), random.Random(0), 0
    for trial in range(24):
        damaged = bytearray(whole[: dice.randrange(len(whole))] if trial < 4 else whole)
        if trial >= 4:  # anywhere, in the header, or in the directory at the end
            damaged[dice.choice([dice.randrange(len(whole)), dice.randrange(200), -dice.randrange(1, 600)])] ^= 16
        for other in folder.iterdir():
            other.unlink()
        path.write_bytes(damaged)
        with opened(model, cache_dir=folder) as runtime:
            reused, *answer = ask(runtime, SYSTEM)
        assert tuple(answer) == expected
        assert bool(reused) != ("damaged or cut off" in logged())
        said += not reused
    assert said > 12
    with opened(write_gguf(tmp_path / "other.gguf", "attention"), cache_dir=folder) as runtime:
        assert ask(runtime, SYSTEM)[0] == 0
    assert "of another model" in logged()


def test_files_stay_within_their_limit_and_are_written_off_the_decoding_thread(tmp_path, monkeypatch):
    writers, fsync = set(), os.fsync
    monkeypatch.setattr("os.fsync", lambda file: writers.add(threading.current_thread().name) or fsync(file))
    with opened(
        write_gguf(tmp_path / "tiny.gguf", "attention"), cache_dir=tmp_path / "kept", cache_dir_size=1
    ) as runtime:
        for seed in range(6):
            ask(runtime, words(seed, 800))
    assert 400_000 < sum(path.stat().st_size for path in (tmp_path / "kept").iterdir()) <= 1 << 20
    assert "echodraft-prompts" in writers
    assert "echodraft-scheduler" not in writers


@pytest.mark.parametrize("rewinds", [True, False])
def test_ram_stays_within_its_limit_and_the_longest_unused_goes_first(rewinds):
    rig = Rig(repeats, rewinds=rewinds, cache_ram=1)
    prompts = [words(seed, 300, 128) for seed in range(8)]
    for prompt in prompts:
        rig.run(prompt, max_tokens=2)
        assert rig.runtime.decoder.prompts.ram.used_bytes() <= 1 << 20
    assert rig.run(prompts[-2], max_tokens=2).stats.cached_tokens > 285
    assert rig.run(prompts[0], max_tokens=2).stats.cached_tokens == 0


def test_nothing_is_kept_for_another_key_or_without_ram():
    rig, prompt = Rig(repeats, slots=2), words(0, 300, 128)
    reused = [rig.run(prompt, owner=owner, max_tokens=2).stats.cached_tokens for owner in "abcab"]
    assert reused == [0, 0, 0, 299, 299]
    rig = Rig(repeats, cache_ram=0)
    assert [rig.run(each, max_tokens=2).stats.cached_tokens for each in (prompt, prompt[::-1], prompt)] == [0, 0, 0]


def test_a_long_prompt_slows_a_stream_beside_it_only_by_the_stated_bound():
    rig = Rig(repeats, slots=2, slope=0.1)
    short = rig.admit(words(0, 5, 128), None, max_tokens=20)
    rig.step()
    rig.admit(words(1, 3000, 128), None, max_tokens=1)
    while not short.done:
        rig.step()
    rows = [sum(len(entry.tokens) for entry in entries) for entries in rig.backend.passes[1:]]
    assert len(rows) == 19
    assert all(0.9 * SHARED_PASS < 1 + 0.1 * (count - 1) <= SHARED_PASS for count in rows)


def test_a_batchs_prompts_are_read_in_full_passes_unless_a_stream_runs_beside_them():
    def rows_beside(*, one_off):
        rig = Rig(repeats, slots=2, slope=0.1)
        rig.admit(words(0, 5, 128), None, max_tokens=20, one_off=one_off)
        rig.step()
        rig.admit(words(1, 3000, 128), None, max_tokens=1, one_off=True)
        rig.step()
        return sum(len(entry.tokens) for entry in rig.backend.passes[-1]) / rig.backend.max_rows

    assert rows_beside(one_off=False) < rows_beside(one_off=True) == 1


def test_a_folder_that_cannot_be_used_is_refused_by_name(tmp_path):
    (taken := tmp_path / "file").touch()
    with pytest.raises(echodraft.EchodraftError, match=r"Cannot keep prompts in .*file"):
        echodraft.load(write_gguf(tmp_path / "tiny.gguf", "attention"), 256, cache_dir=taken)
