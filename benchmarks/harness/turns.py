"""Contenders take turns pass by pass, so that all meet the same noise."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Lap:
    tokens: list[int] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def speed(self) -> float:
        return (len(self.tokens) - 1) / self.seconds if self.seconds else 0.0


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
