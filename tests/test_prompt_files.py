"""When conversations reach --cache-dir, what never does, and what becomes of files whose state cannot be used."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from helpers import ROOT
from scripted import SIZE, Rig, ScriptedBackend, repeats
from test_prompt_cache import DOCUMENT, ask, opened, words
from tiny_models import KINDS, write_gguf

import echodraft
from echodraft.backends.base import StateIdentity
from echodraft.decoding.prompt_cache.files import PromptFiles

FIRST, SECOND = words(1, 100, 128), words(2, 120, 128)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("echodraft.decoding.housekeeping.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept"


def rig_on(folder, **options):
    rig = Rig(repeats, cache_dir=folder, **options)
    rig.cache, rig.housekeeper = rig.runtime.decoder.prompts, rig.runtime.scheduler.housekeeper
    return rig


def answer(rig, prompt, **options):
    """Drive the loop by hand, so that no scheduler's thread does the idle work."""
    generation = rig.admit(prompt, None, **{"max_tokens": 3, **options})
    while rig.step():
        pass
    rig.runtime.decoder.release(generation, finished=True)
    return generation


def idle(housekeeper, clock, seconds):
    """Do what the scheduler does with that much idle time."""
    end = clock.now + seconds
    while (wait := housekeeper.seconds_until_work()) is not None and clock.now + wait <= end:
        clock.now += wait + 1e-9
        housekeeper.work()
        housekeeper._files.wait()
    clock.now = end


def headers(folder):
    return [json.loads(ZipFile(path).read("header.json")) for path in folder.iterdir()]


def saved(folder):
    return sorted(header["tokens"] for header in headers(folder))


def upgrade(monkeypatch):
    monkeypatch.setattr(
        ScriptedBackend, "state_identity", replace(ScriptedBackend.state_identity, build={"release": 2})
    )


def test_every_later_turn_is_saved_within_a_minute(folder, clock):
    rig = rig_on(folder, slots=3)
    chats = [answer(rig, words(seed, 100, 128)).tokens for seed in range(3)]
    idle(rig.housekeeper, clock, 1)
    assert saved(folder) == sorted(chat[:-1] for chat in chats)
    assert rig.housekeeper.seconds_until_work() is None
    chats = [answer(rig, chat + SECOND).tokens for chat in chats]
    assert rig.housekeeper.seconds_until_work() == pytest.approx(59)
    idle(rig.housekeeper, clock, 61)
    assert saved(folder) == sorted(chat[:-1] for chat in chats)


def test_an_answer_that_was_saved_while_it_waited_for_its_reader_is_saved_whole(folder, clock):
    rig = rig_on(folder)
    generation = rig.admit(FIRST, None, max_tokens=9)
    rig.step()
    idle(rig.housekeeper, clock, 1)
    while rig.step():
        pass
    rig.cache.close()
    assert saved(folder) == [generation.tokens[:-1]]


@pytest.mark.parametrize("then", ["idle", "close"])
@pytest.mark.parametrize("fault", ["disk", "memory", "folder before", "folder after", "files"])
def test_a_save_that_went_wrong_is_made_again(folder, clock, monkeypatch, fault, then):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device") if fault == "disk" else MemoryError

    rig = rig_on(folder)
    tokens = answer(rig, FIRST).tokens[:-1]
    with monkeypatch.context() as patch:
        if fault in ("disk", "memory"):
            patch.setattr("os.fsync" if fault == "disk" else "scripted.ScriptedBackend.save", fail)
        elif fault == "folder before":
            folder.rmdir()
        idle(rig.housekeeper, clock, 1)
    if fault == "folder after":
        shutil.rmtree(folder)
    elif fault == "files":
        next(folder.iterdir()).unlink()
    idle(rig.housekeeper, clock, 61) if then == "idle" else rig.cache.close()
    assert saved(folder) == [tokens]
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("cancelled", [False, True])
def test_a_cold_request_neither_reads_the_cache_nor_stays_in_it(folder, clock, rewinds, cancelled):
    rig = rig_on(folder, rewinds=rewinds)
    warm = answer(rig, FIRST).tokens[:-1]
    cold = rig.admit(FIRST + SECOND, None, cold=True, max_tokens=3)
    rig.step()
    if cancelled:
        cold.finish_reason = "length"
        idle(rig.housekeeper, clock, 0.1)
    while rig.step():
        pass
    rig.runtime.decoder.release(cold, finished=not cancelled)
    assert cold.stats.cached_tokens == 0
    assert rig.backend.held == [[]] == [each.tokens for each in rig.runtime.decoder.sequences.slots]
    assert [each.tokens for each in rig.cache.ram.entries] == [warm]
    rig.cache.close()
    assert saved(folder) == [warm]


def test_a_killed_writers_scratch_file_goes_at_the_next_start_and_a_live_ones_stays(folder):
    code = (
        "import sys; from echodraft.util.writing import replacing\n"
        "with replacing(sys.argv[1]) as scratch: scratch.write_text('secret'); print(flush=True); input()"
    )
    folder.mkdir()
    command = [sys.executable, "-c", code, folder / f"{'a' * 24}.prompt"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        PromptFiles(folder, 1 << 20, ScriptedBackend.state_identity)
        assert [path.suffix for path in folder.iterdir()] == [".part"]
        writer.send_signal(signal.SIGKILL)
    (other := folder / ".notes.txt.0123abcd.part").touch()
    PromptFiles(folder, 1 << 20, ScriptedBackend.state_identity)
    assert list(folder.iterdir()) == [other]


@pytest.fixture
def former(folder, monkeypatch):
    """The tokens of a file of the last release, whose state must never be restored."""
    folder.mkdir()
    shutil.copy(ROOT / "tests/fixtures/prompt-1.prompt", folder / f"{'0' * 24}.prompt")
    upgrade(monkeypatch)
    return saved(folder)[0]


def test_a_former_file_is_read_again_when_idle_and_replaced(folder, former, clock, logged):
    (before,) = headers(folder)
    rig = rig_on(folder, rewinds=False, slope=0.1)
    rig.backend.restore = None
    idle(rig.housekeeper, clock, 5)
    assert max(len(entry.tokens) for (entry,) in rig.backend.passes) == 11  # the time of two tokens
    (after,) = headers(folder)
    assert after["identity"] != before["identity"] and after == before | {"version": 2, "identity": after["identity"]}
    assert rig.housekeeper.seconds_until_work() is None
    assert answer(rig_on(folder, rewinds=False), [*former[:190], 1, 2]).stats.cached_tokens == 152
    assert "Ignoring" not in logged()


@pytest.mark.parametrize(("kind", "size", "kernels"), [("attention", 304_384, "stock"), ("hybrid", 305_568, "auto")])
def test_a_file_that_release_0_1_wrote_is_read_again(tmp_path, monkeypatch, clock, kind, size, kernels):
    # That release knew a model by its path, size and time. These are the ones that it saw, and its kernels.
    monkeypatch.setattr(
        "echodraft.backends.llama.format_1_identities.file_stamp", lambda path: ("/tmp/tiny.gguf", size, 0)
    )
    monkeypatch.setenv("ECHODRAFT_ISA", "scalar")
    model, folder = write_gguf(tmp_path / "tiny.gguf", kind), tmp_path / "kept"
    folder.mkdir()
    shutil.copy(ROOT / f"tests/fixtures/prompt-1-{kind}.prompt", folder / f"{'0' * 24}.prompt")
    (before,) = headers(folder)
    assert before["tokens"][:-1] == list(range(3, 43))

    def load(**options):
        engine = echodraft.load(model, 256, threads=1, kernels=kernels, general_corpus=False, **options)
        engine._runtime.decoder.planner.costs.seconds = lambda rows, context: 0.01 * rows  # or reading beats copying
        return engine

    with load(cache_dir=folder) as engine:
        engine._runtime.scheduler.close()
        engine._runtime.decoder.backend.restore = None
        idle(engine._runtime.scheduler.housekeeper, clock, 100)
    (after,) = headers(folder)
    assert after["tokens"] == before["tokens"] and after["identity"] != before["identity"]
    with load(cache_dir=folder) as warm, load() as cold:
        found, expected = (engine.generate([*before["tokens"], 5, 6], 8) for engine in (warm, cold))
    assert (found.stats.cached_tokens, found.tokens) == (len(before["tokens"]), expected.tokens)


def test_a_request_never_gets_a_former_files_state_and_replaces_the_file(folder, former):
    rig = rig_on(folder)
    generation = answer(rig, former + SECOND)
    rig.cache.close()
    assert generation.stats.cached_tokens == 0
    assert saved(folder) == [generation.tokens[:-1]]


def test_reading_again_gives_way_to_requests_and_keeps_their_conversations(folder, former, clock):
    rig = rig_on(folder, slope=0.1)
    idle(rig.housekeeper, clock, 1.05)
    assert 32 < len(rig.backend.held[0]) < len(former)
    waiting = rig.admit(FIRST, None, max_tokens=3)
    rig.step()
    idle(rig.housekeeper, clock, 100)  # as for a stream whose reader is slow
    assert rig.backend.held == [FIRST] and not rig.cache.ram.entries
    while rig.step():
        pass
    rig.runtime.decoder.release(waiting, finished=True)
    idle(rig.housekeeper, clock, 100)
    assert rig.backend.held == [former]
    assert answer(rig, waiting.tokens).stats.cached_tokens == len(waiting.tokens) - 1
    assert saved(folder) == sorted([former, waiting.tokens[:-1]])


@pytest.mark.parametrize("case", ["vocabulary", "context", "model", "failure"])
def test_a_former_file_that_cannot_be_read_now_is_left_as_it_is(folder, former, clock, monkeypatch, case):
    (path,) = folder.iterdir()
    before = path.read_bytes()
    if case == "model":
        monkeypatch.setattr(ScriptedBackend, "state_identity", StateIdentity({}, {}))
    rig = rig_on(folder, n_ctx=100 if case == "context" else 4096, room=lambda rows: case != "failure")
    rig.backend.vocabulary_size = max(former) if case == "vocabulary" else SIZE
    idle(rig.housekeeper, clock, 100)
    assert (rig.backend.passes, rig.housekeeper.seconds_until_work(), path.read_bytes()) == ([], None, before)


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_that_were_read_again_keep_their_owners_and_give_the_bits_of_a_cold_run(tmp_path, clock, kind):
    model, folder = write_gguf(tmp_path / "tiny.gguf", kind), tmp_path / "kept"
    prompts = {"ann": DOCUMENT[:200], "bob": DOCUMENT[200:400]}
    with opened(model) as runtime:
        cache = runtime.decoder.prompts
        files = PromptFiles(folder, 1 << 30, replace(runtime.decoder.backend.state_identity, build={}))
        cold = {}
        for owner, prompt in prompts.items():
            cold[owner] = ask(runtime, prompt, owner)[1:]
            files.write(cache._detached(runtime.decoder.sequences.slots[0]))
    for file in files.stored:
        files.drop_state(file)
    with opened(model, cache_dir=folder) as runtime:
        runtime.scheduler.close()
        idle(runtime.scheduler.housekeeper, clock, 100)
    with opened(model, cache_dir=folder) as runtime:
        assert ask(runtime, prompts["ann"], "bob")[0] == 0
        for owner, prompt in prompts.items():
            reused, *found = ask(runtime, prompt, owner)
            assert reused > 190 and tuple(found) == cold[owner]


@pytest.mark.parametrize("refusal", [lambda slot, state: 0, lambda slot, state: state.data["head"]])
def test_a_state_that_is_refused_is_offered_only_once_and_its_tokens_are_kept(folder, clock, refusal):
    rig = rig_on(folder)
    tokens = answer(rig, FIRST + SECOND).tokens[:-1]
    rig.cache.close()
    tries = []
    for _ in range(2):
        rig = rig_on(folder)
        rig.backend.restore = lambda *given: tries.append(given) or refusal(*given)
        assert answer(rig, [*FIRST, 1, 2]).stats.cached_tokens == 0
    assert len(tries) == 1
    idle(rig_on(folder).housekeeper, clock, 100)
    assert answer(rig_on(folder), [*tokens, 1]).stats.cached_tokens == len(tokens)
