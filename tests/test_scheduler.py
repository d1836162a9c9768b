"""The one driver, under threads, slow readers, failures and forks."""

import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import filelock
import pytest
from helpers import wait_until
from scripted import ScriptedBackend, repeats, runtime_on

from echodraft import EchodraftError, Engine
from echodraft.chat.request import ChatRequest
from echodraft.decoding.scheduler import UNREAD_TOKENS
from echodraft.drafting.ngram_files.storage import open_cache
from echodraft.engine.handle import Delivery

PROMPTS = [random.Random(seed).choices(range(33, 127), k=300) for seed in range(2)]


@pytest.fixture
def backend():
    return ScriptedBackend(repeats)


@pytest.fixture
def scripted(backend, own_cache_folder):
    with Engine(runtime_on(backend)) as engine:
        yield engine


def rows_of(backend):
    return sum(len(entry.tokens) for entries in backend.passes for entry in entries)


def tokens_of(chunks):
    return [token for chunk in chunks if chunk for token in chunk.tokens]


def test_streams_on_two_threads_cost_what_they_cost_in_turn(scripted, backend):
    with ThreadPoolExecutor(2) as pool:
        streamed = list(pool.map(lambda prompt: tokens_of(scripted.stream(prompt, 24, draft=False)), PROMPTS))
    assert rows_of(backend) == 2 * (300 + 23)
    assert streamed == [scripted.generate(prompt, 24).tokens for prompt in PROMPTS]


def test_long_streams_that_one_thread_reads_by_turns_seldom_evict_each_other(scripted, backend):
    length = 3 * UNREAD_TOKENS
    pairs = list(zip_longest(*(scripted.stream(prompt, length, draft=False) for prompt in PROMPTS)))
    assert rows_of(backend) < 2 * 3 * (300 + length)
    assert [tokens_of(chunks) for chunks in zip(*pairs, strict=True)] == [
        scripted.generate(p, length).tokens for p in PROMPTS
    ]


def test_a_stream_that_is_left_half_read_neither_runs_on_nor_blocks_others(scripted, backend):
    stream = scripted.stream(PROMPTS[0], None, draft=False)
    next(stream)
    assert len(scripted.generate(PROMPTS[1], 5, draft=False).tokens) == 5
    assert len(backend.passes) <= UNREAD_TOKENS + 2 + 5
    scripted.close()
    with pytest.raises(EchodraftError, match="closed"):
        list(stream)


def test_a_dropped_stream_is_cancelled(scripted, backend):
    dropped = threading.Event()
    backend.room = lambda rows: not backend.passes or dropped.wait()
    next(scripted.stream(PROMPTS[0], None, draft=False))
    dropped.set()
    scripted.generate(PROMPTS[1], 1)
    assert len(backend.passes) <= 3


@pytest.mark.parametrize("how", ["cancelled", "dropped"])
def test_a_paused_stream_frees_its_slot_with_no_further_request(backend, how):
    runtime = runtime_on(backend)
    scheduler = runtime.scheduler
    handle = runtime.submit(ChatRequest(PROMPTS[0], draft=False), delivery=Delivery(stream=True))
    ended = handle.ended
    wait_until(lambda: len(backend.passes) > UNREAD_TOKENS and not scheduler._thread)
    assert len(scheduler.running) == 1
    if how == "cancelled":
        handle.cancel()
    else:
        del handle
    assert ended.result(60).cancelled
    assert not scheduler.running


@pytest.mark.parametrize("method", ["truncate", "forward"])
def test_a_failure_in_admitting_or_in_a_pass_is_that_requests_alone(scripted, backend, monkeypatch, method):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(backend, method, lambda *_: 1 / 0)
        scripted.generate(PROMPTS[0], 5)
    assert len(scripted.generate(PROMPTS[0], 5).tokens) == 5


def test_nothing_is_tokenised_or_saved_on_the_schedulers_thread(backend, tmp_path, own_cache_folder, monkeypatch):
    runtime, threads = runtime_on(backend, dynamic=tmp_path / "d.edc"), []
    for owner, name in ((runtime.tokenizer, "encode"), (runtime.lookup._file, "_write")):
        work = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, work=work, **k: threads.append(threading.current_thread()) or work(*a, **k)
        )
    Engine(runtime).generate("a\r\nb\r\nc", 5, prediction="a guess")
    assert threads == [threading.current_thread()] * 4  # the prompt, the prediction, a respelling and the save


def test_another_processs_lock_on_the_dynamic_cache_holds_up_no_request(backend, tmp_path, own_cache_folder):
    with Engine(runtime_on(backend, dynamic=tmp_path / "d.edc")) as engine, filelock.FileLock(tmp_path / "d.edc.lock"):
        for prompt in PROMPTS:
            engine.generate(prompt, 5)
        assert not (tmp_path / "d.edc").exists()
    assert len(open_cache(tmp_path / "d.edc").texts) == 2


@pytest.mark.parametrize("method", ["seconds_until_work", "work"])
def test_a_failure_in_idle_work_leaves_no_request_waiting(backend, tmp_path, own_cache_folder, monkeypatch, method):
    with Engine(runtime := runtime_on(backend, cache_dir=tmp_path)) as engine:
        monkeypatch.setattr(runtime.scheduler.housekeeper, method, lambda: 1 / 0)
        for prompt in PROMPTS:
            assert len(engine.generate(prompt, 5).tokens) == 5
            wait_until(lambda: runtime.scheduler._thread is None)


def test_an_idle_scheduler_wakes_for_a_save_that_is_due(backend, tmp_path, own_cache_folder, monkeypatch):
    monkeypatch.setattr("echodraft.decoding.housekeeping._SAVE_EVERY_S", 0.5)
    with Engine(runtime_on(backend, cache_dir=tmp_path / "kept")) as engine:
        for count, prompt in enumerate(PROMPTS, 1):
            engine.generate(prompt, 5)
            wait_until(lambda count=count: len(list(tmp_path.glob("kept/*.prompt"))) == count)


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("saves", [False, True])
def test_a_fork_just_after_an_answer_works(backend, tmp_path, own_cache_folder, monkeypatch, saves):
    with Engine(runtime := runtime_on(backend, cache_dir=tmp_path if saves else None)) as engine:
        ask = (
            runtime.scheduler.housekeeper.seconds_until_work
        )  # the scheduler's thread calls this after the last update
        monkeypatch.setattr(runtime.scheduler.housekeeper, "seconds_until_work", lambda: time.sleep(0.02) or ask())
        for prompt in PROMPTS:
            tokens = engine.generate(prompt, 5).tokens
            if not (child := os.fork()):
                try:
                    saved = any(tmp_path.glob("*.prompt"))
                    os._exit((engine.generate(prompt, 5).tokens, saved) != (tokens, saves))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_fork_works_when_idle_and_is_refused_when_busy_and_exit_is_clean(model):
    script = f"""
import echodraft, os
def in_child():
    if not os.fork():
        try:
            print(len(engine.generate("1, 2,", max_tokens=2).tokens), flush=True)
        except echodraft.EchodraftError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
engine = echodraft.load({str(model)!r}, n_ctx=512, threads=2)
engine.generate("1, 2,", max_tokens=2)
in_child()
stream = engine.stream("1, 2, 3,", max_tokens=400, draft=False)
next(stream)
in_child()
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=120)
    idle, busy = done.stdout.splitlines()
    assert (idle, "forked" in busy, done.returncode, done.stderr) == ("2", True, 0, "")
