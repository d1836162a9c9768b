"""bench gives every contender the same threads, and no ratio unless they got their cores."""

import json
from types import SimpleNamespace

import pytest
from tiny_models import write_gguf

from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.threads import Usage
from echodraft.tools.measure import cores
from echodraft.tools.measure.bench import Measured, summarise
from echodraft.tools.measure.bench_page import render_report
from echodraft.tools.measure.cores import CoreTime, CoreWatch, had_cores
from echodraft.tools.measure.subjects import Timing
from echodraft.util.machine import usable_cores

BENCH = ("bench", "-m", "tiny.gguf", "-c", 512, "--limit", 1, "--no-general-corpus", "-f", "prompt.txt")


@pytest.fixture
def machine(monkeypatch):
    """Four cores, with clocks that move only in `run`."""
    machine = SimpleNamespace(now=Usage(0, 0), idle=0, usable=4)

    def run(seconds, own, idle):
        machine.now = Usage(machine.now.wall + seconds, machine.now.own + own * seconds)
        machine.idle += idle * seconds

    machine.run = run
    monkeypatch.setattr(cores, "usage", lambda: machine.now)
    monkeypatch.setattr(cores, "idle_seconds", lambda: machine.idle)
    monkeypatch.setattr(cores, "usable_cores", lambda: machine.usable)
    monkeypatch.setattr(cores, "default_threads", lambda: 4)
    return machine


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_gguf(tmp_path / "tiny.gguf", "attention")
    (tmp_path / "prompt.txt").write_text("Dear Ann")


@pytest.mark.parametrize(
    ("threads", "own", "idle", "usable", "enough"),
    [
        (4, 3.9, 0, 4, True),
        (4, 1, 3, 4, True),  # threads that sleep between kernels
        (4, 3.2, 0, 4, False),  # beside one busy program
        (3, 3, 0, 4, True),
        (4, 2, 2, 2, False),  # under a container's quota
    ],
)
def test_cores_count_if_they_were_used_or_idle(machine, threads, own, idle, usable, enough):
    machine.usable = usable
    watch = CoreWatch(threads)
    machine.run(5, own, idle)
    assert had_cores([watch.stop()]) == enough


@pytest.mark.parametrize(("idle", "threads"), [(3.9, 4), (3, 3), (0, 1)])
def test_cores_that_are_busy_at_the_start_get_no_thread(machine, monkeypatch, idle, threads):
    monkeypatch.setattr(cores, "time", SimpleNamespace(sleep=lambda seconds: machine.run(seconds, 0, idle)))
    assert cores.threads_for_timing() == threads


@pytest.mark.parametrize("missing", [0, 20])
def test_one_starved_mode_takes_every_ratio_from_the_report(missing):
    fast = Timing(9, 0.1, 1.0, [], cores=CoreTime(1.1, 0))
    slow = Timing(9, 3.0, 30.0, [], cores=CoreTime(33, missing))
    rows = [Measured("edit", "", 0.5, {"stock": slow, "plain": fast, "drafted": fast})]
    facts = {"model": "m.gguf", "url": None, "machine": "", "kernels": "", **summarise(rows)}
    page, summary = render_report(facts, rows), facts["workloads"]["edit"]
    ratios = [summary["speedup"], summary["over_stock"], "times as fast" in page, "over stock" in page]
    assert [bool(ratio) for ratio in ratios] == [not missing] * 4
    assert ("No ratio" in page) == bool(missing)


def test_every_contender_keeps_the_same_threads_and_the_page_is_private(command, inputs, tmp_path, monkeypatch):
    seen, forward = set(), LlamaBackend.forward

    def recording(backend, batch):
        seen.add((backend.context.config.engine.threads, backend.context.config.kernels.instruction_set is None))
        return forward(backend, batch)

    monkeypatch.setattr(LlamaBackend, "forward", recording)
    monkeypatch.setattr(cores, "threads_for_timing", lambda: 1)
    assert ", 1 threads" in json.loads(command(*BENCH, "-n", 2, "--json", "--report", "page.html").stdout)["machine"]
    assert seen == {(1, False), (1, True)}
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600


def test_more_threads_than_cores_give_no_ratio(command, inputs, monkeypatch):
    monkeypatch.setattr(cores, "_TICK_S", 0)  # a tiny model's answer is shorter than a tick
    done = command(*BENCH, "-n", 2, "-t", usable_cores() + 1)
    assert done.exit_code == 0
    assert "No ratio" in done.stdout
    assert "times as fast" not in done.stdout


@pytest.mark.parametrize("name", ["bench", "verify"])
def test_a_limit_of_no_tokens_is_refused(command, name):
    done = command(name, "-m", "missing.gguf", "-n", 0)
    assert (done.exit_code, "no output to measure" in done.said) == (1, True)
