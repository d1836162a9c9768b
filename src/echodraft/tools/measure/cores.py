"""Whether a timed run had a core for each of its threads.

A pass in which one thread waits for a core can take thirty times as long, so times without their cores cannot be
compared.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from echodraft.backends.threads import SLACK, idle_seconds, usage
from echodraft.util.machine import default_threads, usable_cores
from echodraft.util.progress import logger

_SAMPLE_S = 0.5
_TICK_S = 0.01  # the system counts idle time in these


class CoreTime(NamedTuple):
    seconds: float
    missing: float  # in seconds of one core; negative if there were cores to spare


class CoreWatch:
    """Counts the cores that this process used or could have used, from now until `stop`."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._most = usable_cores()
        self._idle = idle_seconds()
        self._start = usage()

    def stop(self) -> CoreTime:
        end = usage()
        seconds = end.wall - self._start.wall
        available = end.own - self._start.own + idle_seconds() - self._idle
        # Under a container's quota, cores are idle that this process may not use.
        return CoreTime(seconds, self._threads * seconds - min(available, self._most * seconds))


def had_cores(times: Sequence[CoreTime]) -> bool:
    allowed = sum(SLACK * each.seconds + 2 * _TICK_S for each in times)
    return sum(each.missing for each in times) <= allowed


def threads_for_timing() -> int:
    """Choose one number of threads for all contenders: one a core, less those that other programs keep busy now."""
    most = default_threads()
    watch = CoreWatch(most)
    time.sleep(_SAMPLE_S)
    sampled = watch.stop()
    free = most - sampled.missing / sampled.seconds
    threads = min(max(int(free + SLACK), 1), most)
    if threads < most:
        logger.info(f"Other programs keep cores busy, so everything is timed on {threads} of {most} threads.")
    return threads
