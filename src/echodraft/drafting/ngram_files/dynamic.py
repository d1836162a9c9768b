"""The dynamic cache on disk: earlier outputs, in a file that several processes may add to."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from glob import escape
from pathlib import Path

import numpy as np

from echodraft.drafting.ngram_files import llama_format
from echodraft.drafting.ngram_files.cache import (
    CLASSIC_ORDERS,
    Cache,
    StoredOutput,
    VocabularyId,
    count_texts,
    pieces_of,
)
from echodraft.drafting.ngram_files.counts import Counts, by_order, run_starts
from echodraft.drafting.ngram_files.storage import open_cache, save_cache
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.locks import Lock, try_lock_beside
from echodraft.util.paths import PathLike, real_path
from echodraft.util.progress import logger
from echodraft.util.writing import check_writable, remove_abandoned, replacing

MAX_TOKENS = 1_000_000  # the oldest outputs go first
MAX_LLAMA_COUNTS = 4_000_000  # for a file in llama.cpp's format; the rarest n-grams go first
_REST_FACTOR = 100  # after a save, wait this many times as long before the next, so saving takes 1% of the time
_LOCK_TIMEOUT_S = 60


def read_dynamic(path: PathLike, tokenizer: Tokenizer | None) -> Cache:
    return open_cache(path, tokenizer, thorough=True) if Path(path).exists() else Cache()


class DynamicFile:
    def __init__(self, path: PathLike, tokenizer: Tokenizer | None) -> None:
        check_writable(path)
        self._path = real_path(path)
        remove_abandoned(self._path.parent, escape(self._path.name))
        self._tokenizer = tokenizer
        self._unsaved: deque[StoredOutput] = deque()
        self._unsaved_tokens = 0
        self._next_save = 0.0
        self._warned = False
        self._adding = threading.Lock()  # held only for a moment, so that a save never holds up `add`
        self._saving = threading.RLock()

    def add(self, text: StoredOutput) -> None:
        with self._adding:
            self._unsaved.append(text)
            self._unsaved_tokens += len(text.tokens)
            while self._unsaved_tokens > MAX_TOKENS and len(self._unsaved) > 1:
                self._unsaved_tokens -= len(self._unsaved.popleft().tokens)

    def save_if_due(self) -> None:
        """Save now and then, without waiting for another thread or process that is saving."""
        if time.monotonic() >= self._next_save and self._saving.acquire(blocking=False):
            try:
                self.save_or_warn(wait=False)
            finally:
                self._saving.release()

    def save_or_warn(self, *, wait: bool = True) -> None:
        """Save where there is nobody to catch an error. What could not be saved waits for the next try."""
        try:
            self.save(wait=wait)
        except EchodraftError as error:
            if not self._warned:
                logger.warning("%s", error)
            self._warned = True

    def save(self, *, wait: bool = True) -> None:
        """Add our new outputs to what the file holds now, which may include another process's."""
        with self._saving:
            if not self._unsaved:
                return
            started = time.monotonic()
            try:
                with ExitStack() as stack:
                    lock = try_lock_beside(self._path, stack, _LOCK_TIMEOUT_S if wait else 0)
                    if lock is not Lock.BUSY:
                        started = time.monotonic()
                        self._save_unsaved()
                    elif wait:
                        raise EchodraftError(f"Cannot lock {self._path}: another process keeps it locked.")
            except OSError as error:
                raise EchodraftError(f"Cannot lock {self._path}: {error.strerror or error}.") from None
            finally:
                self._next_save = started + _REST_FACTOR * min(time.monotonic() - started, 5)

    def _save_unsaved(self) -> None:
        with self._adding:
            texts = list(self._unsaved)
        self._write(read_dynamic(self._path, self._tokenizer), texts)
        saved = set(map(id, texts))
        with self._adding:
            self._unsaved = deque(text for text in self._unsaved if id(text) not in saved)
            self._unsaved_tokens = sum(len(text.tokens) for text in self._unsaved)

    def _write(self, stored: Cache, texts: list[StoredOutput]) -> None:
        if stored.llama_format:  # keep it a file that llama.cpp can go on using
            counts = by_order([*stored.counts(), *count_texts(texts, CLASSIC_ORDERS)])
            room = max(MAX_LLAMA_COUNTS, sum(len(table.followers) for table in stored.tables))
            with replacing(self._path, 0o600) as scratch, scratch.open("wb") as file:
                llama_format.write(_commonest(counts, room), file)
            return
        identity = stored.identity or VocabularyId.of(self._tokenizer)
        pieces = stored.pieces() | pieces_of(self._tokenizer)
        cache = Cache.of(stored.counts(), _newest(stored.texts + texts), identity, pieces)
        save_cache(cache, self._path, mode=0o600)


def _newest(texts: list[StoredOutput]) -> list[StoredOutput]:
    sizes = np.cumsum([len(text.tokens) for text in reversed(texts)])
    kept = int(np.searchsorted(sizes, MAX_TOKENS, side="right"))
    return texts[-kept:] if kept else [StoredOutput(texts[-1].tokens[-MAX_TOKENS:], 0)]


def _commonest(parts: Sequence[Counts], room: int) -> Sequence[Counts]:
    """Keep whole contexts, those seen most often, so that the shares of their followers stay true."""
    if sum(len(part.keys) for part in parts) <= room:
        return parts
    totals = []
    for part in parts:
        starts = run_starts(part.grams()[:, :-1])
        sums = np.add.reduceat(part.counts, starts, dtype=np.int64)
        totals.append(np.repeat(sums, np.diff(starts, append=len(part.keys))))
    kept = np.zeros(sum(map(len, totals)), bool)
    kept[np.argsort(-np.concatenate(totals), kind="stable")[:room]] = True
    masks = np.split(kept, np.cumsum([len(total) for total in totals])[:-1])
    return [Counts(part.order, part.keys[mask], part.counts[mask]) for part, mask in zip(parts, masks, strict=True)]
