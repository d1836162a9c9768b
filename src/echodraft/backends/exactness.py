"""Probing whether a back end gives bit-equal logits however tokens are grouped into passes."""

import random

import numpy as np

from echodraft.backends.base import Backend, Batch, BatchEntry, Logits

# Kernels switch at small counts, at each tile size, and between one row and several.
_SIZES = (2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 32, 33, 64, 65)
_DEEP = 500  # the rows from here on cross 512 cells, where single rows move to a split attention kernel
_SHALLOW_ROWS = 9


def exact_rows(backend: Backend, vocabulary_size: int) -> int | None:
    """Return the most rows that a pass can have and still round as one row does; None if there is no such limit."""
    probe = _Probe(backend, vocabulary_size)
    try:
        most = probe.most_rows(start=3, rows=_SHALLOW_ROWS)
        if most >= min(_SHALLOW_ROWS, probe.room - 3):
            most = _SIZES[-1]
        if most > 1:
            most = min(most, probe.most_rows(start=max(1, min(_DEEP, probe.room - _SIZES[-1])), rows=max(most, 16)))
        if most > 1 and backend.slots > 1 and not probe.agrees_when_shared(most):
            return 1
        return None if most >= _SIZES[-1] and probe.prompts_agree() else most
    finally:
        for slot in range(backend.slots):
            backend.truncate(slot, 0)


class _Probe:
    def __init__(self, backend: Backend, vocabulary_size: int) -> None:
        self._backend = backend
        self.room = backend.n_ctx
        self._tokens = random.Random(0).choices(range(vocabulary_size), k=min(self.room, _DEEP + 2 * _SIZES[-1]))
        self._start = 0
        self._alone = np.empty((0, 0), np.float32)

    def most_rows(self, start: int, rows: int) -> int:
        """Compare passes of each size with single rows, after `start` tokens."""
        rows = min(rows, len(self._tokens) - start, self._backend.max_rows)
        self._start = start
        self._backend.truncate(0, 0)
        self._rewind(start)
        self._alone = np.concatenate([self._entry(start + row, 1) for row in range(rows)])
        most = 1
        for size in (size for size in _SIZES if size <= rows):
            # The last rows, so that even the smallest pass lies past the deep boundary.
            first = rows - size
            self._rewind(start + first, singly_from=start)
            if not np.array_equal(self._entry(start + first, size), self._alone[first:]):
                break
            most = size
        return most

    def agrees_when_shared(self, most: int) -> bool:
        """Compare with passes that another sequence shares, with equal and with unequal parts."""
        for own, other in ((1, 1), (2, 1), (4, 4), (5, 3)):
            if own + other <= min(most, len(self._alone)):
                self._rewind(self._start)
                entries = [
                    BatchEntry(0, self._tokens[self._start :][:own], own),
                    BatchEntry(1, self._tokens[:other], other),
                ]
                if not np.array_equal(self._backend.forward(Batch(entries)).logits[0], self._alone[:own]):
                    return False
        return True

    def prompts_agree(self) -> bool:
        """Compare with a prompt prefilled in other steps, as happens when a prefix is reused or a pass is shared."""
        end = self._start + len(self._alone)
        self._backend.truncate(0, 0)
        self._entry(0, 1)
        self._prefill(1, end - 1, step=self._backend.max_rows * 3 // 4 + 1)
        last = self._backend.forward(Batch([BatchEntry(0, self._tokens[end - 1 : end], 1)])).logits[0]
        return np.array_equal(last, self._alone[-1:])

    def _rewind(self, length: int, singly_from: int | None = None) -> None:
        cached = self._backend.truncate(0, length)
        boundary = length if singly_from is None else singly_from
        if cached < boundary:
            self._prefill(self._backend.truncate(0, 0), boundary, self._backend.max_rows)
        self._prefill(max(cached, boundary), length, step=1)

    def _prefill(self, start: int, end: int, step: int) -> None:
        for at in range(start, end, step):
            self._backend.forward(Batch([BatchEntry(0, self._tokens[at : min(at + step, end)], 1)]))

    def _entry(self, start: int, rows: int) -> Logits:
        return self._backend.forward(Batch([BatchEntry(0, self._tokens[start : start + rows], rows)])).logits[0].copy()
