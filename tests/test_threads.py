"""The number of threads follows the cores that passes get. benchmarks/speed/busy.py measures what that gains."""

from contextlib import closing

import numpy as np
import tiny_families as tiny

from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.backends.threads import ThreadCount, Usage, idle_seconds
from echodraft.config.engine import EngineConfig


class Machine:
    """A fair scheduler, with clocks that move only as passes run."""

    def __init__(self, cores, threads):
        self.cores, self.now, self.idle = cores, Usage(1000, 0), 0
        self.count = ThreadCount(threads, self.now, lambda: self.idle)

    def run(self, seconds, busy=0, share=1):
        """Return the thread count of each pass. Threads are runnable for a `share` of the time."""
        counts = []
        for _ in range(int(seconds * 16)):
            counts.append(threads := self.count.threads)
            wanted = threads * share + busy
            start, own = self.now, threads * share * min(1, self.cores / wanted)
            self.now = Usage(start.wall + 1 / 16, start.own + own / 16)
            self.idle += max(self.cores - wanted, 0) / 16
            self.count.record(start, self.now)
        return counts


def test_threads_give_way_to_busy_programs_and_come_back():
    machine = Machine(cores=8, threads=8)
    assert set(machine.run(2)) == {8}
    assert machine.run(1, busy=2)[4:] == [6] * 12
    assert machine.run(1, busy=20)[-1] == 1
    assert machine.run(1)[4:] == [8] * 12


def test_waiting_for_the_disk_or_spare_cores_cost_no_threads():
    assert set(Machine(cores=4, threads=4).run(2, share=0.2)) == {4}
    assert set(Machine(cores=16, threads=8).run(2, busy=8)) == {8}


def test_all_threads_are_tried_again_now_and_then():
    counts = Machine(cores=2, threads=2).run(100, busy=1)
    assert 2 < counts.count(2) < 0.01 * len(counts)


def test_a_change_of_threads_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr("echodraft.backends.llama.context_opening.default_threads", lambda: 3)
    kernels, entry = Kernels(instruction_set=instruction_set()), BatchEntry(0, range(3, 40), 5)
    path = tiny.qwen35(tmp_path / "model.gguf")
    with closing(open_llama(EngineConfig(model=path, n_ctx=64), kernels=kernels)) as backend:
        expected = backend.forward(Batch([entry])).logits[0].copy()
        backend.truncate(0, 0)
        backend._thread_count.threads = 1
        assert np.array_equal(backend.forward(Batch([entry])).logits[0], expected)
        assert backend.threads == 1
    assert idle_seconds() > 0
