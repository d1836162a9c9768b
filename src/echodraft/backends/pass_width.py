"""Finding the width of padded passes: the one that pays best, of those that a probe finds bit-equal."""

import math
import random
import time
from collections.abc import Mapping, Sequence

import numpy as np

from echodraft.backends.base import Backend, Batch, BatchEntry, Logits
from echodraft.backends.padding import steady_rows

Costs = Mapping[int, float]  # the seconds of a pass, by its rows

WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# Kinds of text, each as the chance that a drafted token is accepted and its share of all text. The width must not
# depend on whether a head is in use, or leaving the head out would change the output.
EDITS = 0.95
_TEXTS = {0.3: 0.5, 0.65: 0.3, EDITS: 0.2}  # fresh text with lookup alone, fresh text with a head, and edits
_WARM_UPS, _TIMED = 2, 5  # CUDA records a graph on the second pass of a shape
_WIDTH_S = 0.5  # a slow device is timed only this long at each width
_HOPELESS = 4  # one-row passes; nothing wider than a pass that takes this long could pay
# Attention splits its work in one way while the device has idle cores, and in another once the cache is long.
_SHALLOW, _DEEP = 3, 4100
_DEEP_PREFILL_S = 2.0
_FIRST_PREFILL_ROWS = 64


def speed(costs: Costs, width: int, acceptance: float) -> float:
    """Return the tokens a second that passes of this width give."""
    return sum(acceptance**drafted for drafted in range(width)) / costs[width]


def best_width(costs: Costs, widest: int) -> int:
    """There is always room for a draft, if the back end allows one."""

    def merit(width: int) -> float:
        return sum(share * math.log(speed(costs, width, acceptance)) for acceptance, share in _TEXTS.items())

    return max((width for width in costs if 1 < width <= widest), key=merit, default=1)


def widest_pass(backend: Backend) -> int:
    """Padding is taken back after every pass, which a back end that does not rewind can do only by running it again."""
    return min(backend.max_draft + 1, backend.max_outputs, backend.n_ctx) if backend.rewinds else 1


def measure_widths(backend: Backend) -> dict[int, float]:
    """Time passes of padding alone. What drafts add to that, as they do with experts, is the planner's business."""
    costs: dict[int, float] = {}
    for width in WIDTHS:
        if width > min(backend.max_outputs, backend.n_ctx):
            break
        costs[width] = _seconds(backend, BatchEntry(0, [0] * width, width, drafted=0))
        if costs[width] > _HOPELESS * costs[1]:
            break
    return costs


def measure_prefill(backend: Backend, vocabulary_size: int, budget_s: float) -> float:
    """Time a full pass of prefill, or return the time of a smaller one that is already over the budget."""
    most = min(backend.max_rows, backend.n_ctx)
    for rows in sorted({min(_FIRST_PREFILL_ROWS, most), most}):
        seconds = _seconds(backend, BatchEntry(0, random.Random(0).choices(range(vocabulary_size), k=rows), 1))
        if seconds > budget_s:
            break
    return seconds


def _seconds(backend: Backend, entry: BatchEntry) -> float:
    times: list[float] = []
    while len(times) < _WARM_UPS + _TIMED and sum(times[1:]) < _WIDTH_S:
        started = time.perf_counter()
        backend.forward(Batch([entry]))
        times.append(time.perf_counter() - started)
        backend.truncate(0, 0)
    return min(times)


def is_bit_equal(backend: Backend, width: int, vocabulary_size: int) -> bool:
    """Tell whether a pass full of drafts gives what padded plain decoding does, early and late in a text."""
    probe = _PaddedProbe(backend, width, vocabulary_size)
    try:
        return probe.agrees_at(_SHALLOW) and probe.agrees_at(_DEEP)
    finally:
        backend.truncate(0, 0)


class _PaddedProbe:
    def __init__(self, backend: Backend, width: int, vocabulary_size: int) -> None:
        self._backend, self._width = backend, width
        self._tokens = random.Random(0).choices(range(vocabulary_size), k=_DEEP + backend.max_rows + 4 * width)
        self._length = 0

    def agrees_at(self, depth: int) -> bool:
        """The pass after the drafts is compared too, since it shows what they have left in the cache."""
        backend, width = self._backend, self._width
        self._prefill(min(depth, backend.n_ctx - 2 * width))
        start, rows = self._length, steady_rows(backend, 0, self._length, width)
        if start + rows + width > backend.n_ctx:
            return True
        # Restoring may lay the cache out differently, so both runs start from a restored one.
        state = backend.save(0, checkpoint=True)
        runs = []
        for sizes in ([rows, 1], [1] * (rows + 1)):
            if backend.restore(0, state) != start:
                return False
            self._length = start
            runs.append(np.concatenate([self._decode(size) for size in sizes]))
        self._length = backend.restore(0, state)
        return np.array_equal(runs[0], runs[1])

    def _prefill(self, depth: int) -> None:
        """A slow device goes only as deep as it gets in a few seconds, so the first passes are short."""
        deadline = time.perf_counter() + _DEEP_PREFILL_S
        while self._length < max(depth, 1) and time.perf_counter() < deadline:
            rows = min(self._backend.max_rows, max(self._length, _FIRST_PREFILL_ROWS), max(depth, 1) - self._length)
            tokens = self._next(rows)
            self._backend.forward(Batch([BatchEntry(0, tokens, 1)]))
            self._length += len(tokens)

    def _decode(self, count: int) -> Logits:
        tokens = self._next(count)
        padded = [*tokens, *[tokens[-1]] * (self._width - count)]
        logits = self._backend.forward(Batch([BatchEntry(0, padded, self._width)])).logits[0][:count].copy()
        self._length = self._backend.truncate(0, self._length + count)
        return logits

    def _next(self, count: int) -> Sequence[int]:
        return self._tokens[self._length : self._length + count]
