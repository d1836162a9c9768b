"""Counting n-grams and adding counts up, as sorted arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from echodraft.util.errors import EchodraftError

Tokens = NDArray[np.int32]
Words = NDArray[np.uint32]
Keys = NDArray[Any]

TOKEN_BITS = 21
MAX_COUNT = 2**31 - 1  # counts stop here, the most that llama.cpp's files hold
_BATCH = 1 << 24


@dataclass(frozen=True)
class Counts:
    """How often each context of `order` tokens had each follower. A key packs the context, then the follower."""

    order: int
    keys: Keys  # sorted and distinct
    counts: Words

    @classmethod
    def of(cls, grams: Tokens, counts: NDArray[np.integer[Any]] | None = None) -> "Counts":
        """Count the rows of `grams`, each once unless `counts` is given."""
        keys = _pack(grams)
        if counts is None:
            return _tally(grams.shape[1] - 1, keys)
        ranking = np.argsort(keys, kind="stable")
        keys = keys[ranking]
        starts = run_starts(keys)
        sums = np.add.reduceat(counts[ranking], starts, dtype=np.int64)
        return cls(grams.shape[1] - 1, keys[starts], np.minimum(sums, MAX_COUNT).astype(np.uint32))

    def grams(self) -> Tokens:
        """Return one row for each key: the context, then the follower."""
        grams = np.empty((len(self.keys), self.order + 1), np.int32)
        for column in range(self.order + 1):
            if self.keys.dtype == np.uint64:
                grams[:, column] = (self.keys >> np.uint64(TOKEN_BITS * (self.order - column))) % (1 << TOKEN_BITS)
            else:
                digits = self.keys.view(np.uint8).reshape(-1, self.order + 1, 3)[:, column].astype(np.int32)
                grams[:, column] = digits[:, 0] << 16 | digits[:, 1] << 8 | digits[:, 2]
        return grams

    def __add__(self, other: "Counts") -> "Counts":
        if len(other.keys) > len(self.keys):
            return other + self
        if not len(other.keys):
            return self
        places = np.searchsorted(self.keys, other.keys)
        known = self.keys[np.minimum(places, len(self.keys) - 1)] == other.keys
        counts = self.counts.copy()
        counts[places[known]] = np.minimum(counts[places[known]] + other.counts[known], MAX_COUNT)
        new = ~known
        places = places[new]
        keys = np.insert(self.keys, places, other.keys[new])
        return Counts(self.order, keys, np.insert(counts, places, other.counts[new]))


class NgramCounter:
    """Counts n-grams as they stream past. Memory follows the number of distinct ones, not the length of the text."""

    def __init__(self, order: int) -> None:
        self._total = Counts.of(np.empty((0, order + 1), np.int32))
        self._waiting = [self._total.keys]
        self._waiting_size = 0

    def add(self, tokens: Tokens, skip: int = 0) -> None:
        """Count each token from `skip` on under the tokens before it."""
        order = self._total.order
        tokens = tokens[max(skip - order, 0) :]
        if len(tokens) > order:
            self._waiting.append(_pack(sliding_window_view(tokens, order + 1)))
            self._waiting_size += len(tokens) - order
        # Batches grow with the total, since each merge copies all of it.
        if self._waiting_size > max(_BATCH, len(self._total.keys) // 2):
            self.total()

    def total(self) -> Counts:
        keys = np.concatenate(self._waiting)
        self._waiting = [keys[:0].copy()]
        self._waiting_size = 0
        self._total += _tally(self._total.order, keys)
        return self._total


def by_order(parts: Iterable[Counts]) -> list[Counts]:
    """Add up the parts of each order, and return the sums that hold anything, shortest order first."""
    sums: dict[int, Counts] = {}
    for part in parts:
        sums[part.order] = sums[part.order] + part if part.order in sums else part
    return [sums[order] for order in sorted(sums) if len(sums[order].keys)]


def run_starts(items: NDArray[Any]) -> NDArray[np.intp]:
    """Return where each run of equal items, or of equal rows, begins."""
    begins = np.zeros(len(items), bool)
    begins[:1] = True
    columns = items.T if items.ndim == 2 else [items]
    for column in columns:
        begins[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(begins)


def _tally(order: int, keys: Keys) -> Counts:
    keys.sort()
    starts = run_starts(keys)
    return Counts(order, keys[starts], np.diff(starts, append=len(keys)).astype(np.uint32))


def _pack(grams: Tokens) -> Keys:
    """Make keys that sort as their rows do: integers where they fit, which sort far faster, and otherwise bytes."""
    rows, width = grams.shape
    if rows and grams.max() >= 1 << TOKEN_BITS:
        raise EchodraftError(f"Count tables hold token ids under {1 << TOKEN_BITS:,}, not {grams.max():,}.")
    if width * TOKEN_BITS > 64:
        digits = grams.astype(">u4", order="C").view(np.uint8).reshape(rows, width, 4)[:, :, 1:]
        return np.ascontiguousarray(digits).reshape(rows, 3 * width).view(f"S{3 * width}").ravel()
    keys = np.zeros(rows, np.int64)
    for column in grams.T:
        keys <<= TOKEN_BITS
        keys |= column
    return keys.view(np.uint64)
