"""Choosing among ways to run a model by probing them for exactness. Verdicts are cached."""

import random
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from echodraft.backends.base import Backend, Batch, BatchEntry
from echodraft.backends.exactness import exact_rows
from echodraft.backends.padding import Padding
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger

_KIND = "exact-2"


class Opened(NamedTuple):
    backend: Backend
    kernels: str
    exact_rows: int | None
    own_kernels: bool
    exact: bool  # by construction, or as far as the probe can tell
    padding: Padding | None = None
    promise: str | None = None  # what the padding makes exact

    @property
    def width(self) -> int:
        return self.padding.width if self.padding else 0

    @property
    def stated_promise(self) -> str:
        if self.promise:
            return self.promise
        if self.exact:
            return "Output is exact."
        return "Output is not exact: at a near tie, drafting can change it. --exact prevents that."


class Candidate(NamedTuple):
    name: str
    open: Callable[[], Backend]
    own: bool = False


def first_exact(candidates: Sequence[Candidate], identity: str, vocabulary_size: int) -> Opened:
    """A cached verdict holds only if a pass still gives the bits that it gave then."""
    known = cache_get(_KIND, identity)
    if known:
        index, rows, bits = known
        opened = open_candidate(candidates[index], rows, probed=True)
        if bits != checksum(opened.backend, vocabulary_size):
            opened.backend.close()
            known = None
    if not known:
        index, rows = _probe(candidates, vocabulary_size)
        opened = open_candidate(candidates[index], rows, probed=True)
        cache_put(_KIND, identity, [index, rows, checksum(opened.backend, vocabulary_size)])
    if rows == 1:
        logger.warning(
            "No settings give bit-equal logits for this model on this machine, so exact mode will not draft."
        )
    return opened


def checksum(backend: Backend, vocabulary_size: int, rows: int = 16) -> int:
    """Sum up the bits of one pass."""
    tokens = random.Random(0).choices(range(vocabulary_size), k=min(rows, backend.n_ctx))
    result = zlib.crc32(backend.forward(Batch([BatchEntry(0, tokens, len(tokens))])).logits[0].tobytes())
    backend.truncate(0, 0)
    return result


def open_candidate(candidate: Candidate, rows: int | None, *, probed: bool) -> Opened:
    backend = candidate.open()
    return Opened(backend, candidate.name, rows, candidate.own, probed or backend.exact)


def _probe(candidates: Sequence[Candidate], vocabulary_size: int) -> tuple[int, int | None]:
    """Candidates come fastest first. Take the first that allows useful drafts, or else the one that allows most."""
    logger.info("Probing for bit-equal logits (once for each model and machine)...")
    best = (0, 1)
    for index, candidate in enumerate(candidates):
        try:
            backend = candidate.open()
        except EchodraftError:
            if index == 0:
                raise
            continue  # not every model and device has every kind of KV cache
        try:
            rows = exact_rows(backend, vocabulary_size)
        finally:
            backend.close()
        if rows is None or rows >= 16:
            return index, rows
        best = max(best, (index, rows), key=lambda pair: pair[1])
    return best
