"""Timing, once for each machine, the kernels' choices that cannot change a bit. csrc/kernels/tuning.h explains them.

A large model has time for only a few passes. So each product within a pass takes a candidate at random, and is compared
with the same product of the other layers. Whatever slows the machine for a moment then falls on all candidates alike.
"""

import platform
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from echodraft.backends.threads import Usage, usage
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.machine import processor_name

if TYPE_CHECKING:
    from echodraft._kernels import KernelControl

# A smaller model may stay in the processor's cache, and then says nothing about reading from memory.
LEAST_MODEL_BYTES = 200 << 20
MOST_ROWS = 64
_KIND = "tuning-1"
_BUDGET_S = 2.8
# Programs that compete for memory, and not for our cores, cannot be noticed. So no choice is kept for ever.
_LIFETIME_S = 30 * 24 * 3600
_LEAST_SHARE_OF_CORES = 0.8
_LEAST_GAIN = 0.015  # over the default; less may be noise
_LEAST_SAMPLES = 3  # of a candidate, to judge it
_MOST_SLOWDOWN = 1.5  # a product that took longer than this, beside its like, was probably interrupted


class Prefetch(NamedTuple):
    streams: int
    distance: int
    level: int  # the cache that is fetched into; 0 for non-temporal


class Tuning(NamedTuple):
    few_rows: Prefetch
    many_rows: Prefetch
    batch_bytes: int
    private_inputs: int

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Tuning":
        few_rows, many_rows, batch_bytes, private_inputs = values
        return cls(Prefetch(*few_rows), Prefetch(*many_rows), batch_bytes, private_inputs)


class Experiment(NamedTuple):
    setting: str
    values: Sequence[Any]
    rows: int
    share_of_time: float


class ProductTime(NamedTuple):
    product: str  # the same in every layer
    candidate: Tuning
    seconds: float


_PREFETCHES = [Prefetch(*each) for each in product((1, 2, 4), (1536, 3072, 8192), (0, 1, 2))]
_EXPERIMENTS = (
    Experiment("few_rows", _PREFETCHES, rows=1, share_of_time=0.3),
    Experiment("many_rows", _PREFETCHES, rows=4, share_of_time=0.3),
    Experiment("private_inputs", (0, 16 << 10, 64 << 10), rows=4, share_of_time=0.1),
    Experiment("batch_bytes", (96 << 10, 192 << 10, 384 << 10, 768 << 10), rows=MOST_ROWS, share_of_time=0.3),
)


def cached_tuning(instruction_set: str, threads: int) -> Tuning | None:
    known = cache_get(_KIND, _identity(instruction_set, threads))
    if known and 0 <= time.time() - known["made"] < _LIFETIME_S:
        return Tuning.of(known["tuning"])
    return None


def tune(
    request: "KernelControl", instruction_set: str, threads: int, run_pass: Callable[[int], None]
) -> Tuning | None:
    """Return the best choices, and cache them. Returns None if the machine is too busy, for a later load to try.

    `run_pass` takes a number of rows.
    """
    tuner = _Tuner(request, threads, run_pass)
    best, deadline = Tuning.of(request.tuning), tuner.started.wall
    for experiment in _EXPERIMENTS:
        deadline += experiment.share_of_time * _BUDGET_S
        best = tuner.improve(best, experiment, deadline)
        if not tuner.has_its_cores():
            return None
    cache_put(_KIND, _identity(instruction_set, threads), {"made": time.time(), "tuning": best})
    return best


class _Tuner:
    def __init__(self, request: "KernelControl", threads: int, run_pass: Callable[[int], None]) -> None:
        self._request, self._threads, self._run_pass = request, threads, run_pass
        self.started: Usage = usage()
        self._seconds_a_row = 0.0  # in the last pass; the next has as many rows or more, and so takes no more for each

    def has_its_cores(self) -> bool:
        now = usage()
        return now.own - self.started.own >= _LEAST_SHARE_OF_CORES * self._threads * (now.wall - self.started.wall)

    def improve(self, default: Tuning, experiment: Experiment, deadline: float) -> Tuning:
        """The worse half of the candidates drops out when half of the time is spent, and again at three quarters."""
        changed = (default._replace(**{experiment.setting: value}) for value in experiment.values)
        candidates = list(dict.fromkeys([default, *changed]))
        samples: list[ProductTime] = []
        costs: dict[Tuning, float] = {}
        started = usage().wall
        for share in (0.5, 0.75, 1):
            while usage().wall + experiment.rows * self._seconds_a_row < started + share * (deadline - started):
                samples += self._time_pass(candidates, experiment.rows)
            costs = relative_costs(samples)
            if default in costs:
                judged = sorted((each for each in candidates if each in costs), key=costs.__getitem__)
                candidates = list(dict.fromkeys([default, *judged[: len(judged) // 2 + 1]]))
        if default not in costs:
            return default
        best = min(candidates, key=costs.__getitem__)
        return best if costs[best] < (1 - _LEAST_GAIN) * costs[default] else default

    def _time_pass(self, candidates: list[Tuning], rows: int) -> list[ProductTime]:
        started = usage().wall
        self._request.start_timing(candidates)
        try:
            self._run_pass(rows)
        finally:
            steps = self._request.stop_timing()
        self._seconds_a_row = (usage().wall - started) / rows
        samples = []
        for ops, _, trial, seconds in steps:
            # The output matrix has no like within its pass.
            if trial is not None and "blk." in ops:
                samples.append(ProductTime(re.sub(r"blk\.\d+", "", ops), candidates[trial], seconds))
        return samples


def relative_costs(samples: Sequence[ProductTime]) -> dict[Tuning, float]:
    """Return the time that each candidate took, over the usual time of the products that it was given."""
    by_product = defaultdict(list)
    for sample in samples:
        by_product[sample.product].append(sample.seconds)
    usual = {name: statistics.median(seconds) for name, seconds in by_product.items()}
    by_candidate = defaultdict(list)
    for sample in samples:
        by_candidate[sample.candidate].append(sample)
    costs = {}
    for candidate, own in by_candidate.items():
        if len(own) >= _LEAST_SAMPLES:
            taken = sum(min(sample.seconds, _MOST_SLOWDOWN * usual[sample.product]) for sample in own)
            costs[candidate] = taken / sum(usual[sample.product] for sample in own)
    return costs


def _identity(instruction_set: str, threads: int) -> str:
    return repr((platform.node(), processor_name(), instruction_set, threads))
