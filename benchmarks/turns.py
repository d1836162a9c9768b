"""Contenders take short turns on the machine, so that all meet the same noise. Servers are paused between theirs."""

import os
import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

TURN_S = 0.2  # long enough that refilling the processor's caches does not count
SETTLE_S = 0.01  # for the last contender's threads to stop spinning

Turns = Iterator[None]


@dataclass
class Lap:
    tokens: list[int] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def speed(self) -> float:
        return (len(self.tokens) - 1) / self.seconds if self.seconds else 0.0


def take_turns(contenders: Iterable[Turns]) -> None:
    waiting = list(contenders)
    while waiting:
        for contender in random.sample(waiting, len(waiting)):
            time.sleep(SETTLE_S)
            if next(contender, True):
                waiting.remove(contender)


def in_process(passes: Iterator[list[int]], lap: Lap) -> Turns:
    """The first pass is not timed."""
    lap.tokens += next(passes, [])
    started = time.perf_counter()
    for tokens in passes:
        lap.tokens += tokens
        if (elapsed := time.perf_counter() - started) > TURN_S:
            lap.seconds += elapsed
            yield
            started = time.perf_counter()
    lap.seconds += time.perf_counter() - started


class Served:
    """Work that waits on a server of our own starting. `paused` is the time to take off what the work measured."""

    def __init__(self, pid: int, work: Callable[[], object], first_turn_s: float, turn_s: float = TURN_S) -> None:
        self.pid, self.work, self.first_turn_s, self.turn_s = pid, work, first_turn_s, turn_s
        self.result, self.paused, self.waited = None, 0.0, 0.0

    def turns(self) -> Turns:
        with ThreadPoolExecutor(1) as pool:
            future, turn = pool.submit(self._timed), self.first_turn_s
            while not wait([future], turn).done:
                os.kill(self.pid, signal.SIGSTOP)
                stopped, turn = time.perf_counter(), self.turn_s
                try:
                    if wait([future], SETTLE_S).done:  # its answer was already on the way
                        break
                    yield
                finally:
                    os.kill(self.pid, signal.SIGCONT)
                self.paused += time.perf_counter() - stopped
            self.result = future.result()

    @property
    def seconds(self) -> float:
        return self.waited - self.paused

    def _timed(self) -> object:
        started = time.perf_counter()
        result = self.work()
        self.waited = time.perf_counter() - started
        return result


def race(runners: dict[str, Iterator[list[int]]]) -> dict[str, Lap]:
    """Advance whichever runner is behind by one pass: the most precise way, if all run in this process."""
    laps = {name: Lap(next(runner, [])) for name, runner in runners.items()}
    while runners:
        name = min(runners, key=lambda name: len(laps[name].tokens))
        started = time.perf_counter()
        tokens = next(runners[name], None)
        laps[name].seconds += time.perf_counter() - started
        if tokens is None:
            del runners[name]
        else:
            laps[name].tokens += tokens
    return laps
