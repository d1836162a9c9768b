"""Running passes on fewer threads while other programs keep some cores busy.

Threads meet at a barrier hundreds of times in a pass. If one of them has no core, the others spin there for a whole
time slice, and a pass can take thirty times as long as it would on one thread.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

_WINDOW_S = 0.1  # of passes; the system counts idle time in hundredths of a second
SLACK = 0.25  # of a core, which the server's other threads and its clients may take
# On a shared host no core may ever be idle, although our share of it would give us all that we ask for.
_RETRY_S = 30


class Usage(NamedTuple):
    """Clocks in seconds."""

    wall: float
    own: float  # this process's time on all cores


def usage() -> Usage:
    return Usage(time.perf_counter(), time.process_time())


def idle_seconds() -> float:
    """Return the idle time of the cores that this process may use."""
    import psutil

    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return sum(each.idle + getattr(each, "iowait", 0) for index, each in enumerate(cores) if index in allowed)


class ThreadCount:
    """Follows the cores that passes really get. Call `record` after each, and run the next on `threads`."""

    def __init__(self, most: int, now: Usage, idle_seconds: Callable[[], float] = idle_seconds) -> None:
        self.threads = self._most = most
        self._idle_seconds, self._lowered_at = idle_seconds, 0.0
        self._window_start, self._idle_at_start = now, idle_seconds()
        self._in_passes = Usage(0, 0)

    def record(self, start: Usage, end: Usage) -> None:
        wall, own = self._in_passes.wall + end.wall - start.wall, self._in_passes.own + end.own - start.own
        self._in_passes = Usage(wall, own)
        if wall < _WINDOW_S:
            return
        idle, since = self._idle_seconds(), self._window_start
        cores_had = own / wall
        cores_free = (idle - self._idle_at_start + end.own - since.own) / (end.wall - since.wall)
        self._window_start, self._idle_at_start, self._in_passes = end, idle, Usage(0, 0)
        # Threads that wait for the disk get no time either, but then cores are idle.
        cores = max(int(max(cores_had, cores_free) + SLACK), 1)
        if cores < self.threads:
            self.threads, self._lowered_at = cores, end.wall
        elif end.wall > self._lowered_at + _RETRY_S:
            self.threads = self._most
        else:
            self.threads = min(cores, self._most)
