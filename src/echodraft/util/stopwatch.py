"""Timing the named steps of a long piece of work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from echodraft.util.progress import logger


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by step, in the order of their first runs

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        taken = time.perf_counter() - started
        self.seconds[name] = self.seconds.get(name, 0.0) + taken
        logger.debug(f"{name}: {taken:.3f} s")
