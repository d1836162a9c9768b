"""Reading again the tokens of saved prompts whose state cannot be used, in time that no request wants."""

import time
from bisect import bisect
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from echodraft.backends.base import Backend, BatchEntry
from echodraft.decoding.prompt_cache.files import PromptFiles, Stored
from echodraft.drafting.cost import CostModel

if TYPE_CHECKING:
    from echodraft.decoding.prompt_cache.cache import PromptCache

# How long the engine must have been idle. Taking a conversation's slot makes its next turn wait for a copy.
_QUIET_S, _QUIET_TO_DISPLACE_S = 1.0, 30.0
# A request that arrives during a pass waits for its end, so a pass takes this long, or as long as two tokens do.
_PASS_S = 0.05
_REST_S = 0.01  # between passes, so that the scheduler sees an idle engine and is free to close


class Rereader:
    """Works through the files one short pass at a time. A request that needs the slot just takes it."""

    def __init__(self, cache: "PromptCache", files: PromptFiles, backend: Backend, costs: CostModel) -> None:
        self._cache, self._files, self._backend, self._costs = cache, files, backend, costs
        self._tried: set[Path] = set()
        self._reading: Stored | None = None
        self._next_pass = 0.0

    def seconds_until_pass(self) -> float | None:
        if not self._wanted() or (slot := self._slot()) is None:
            return None
        cached = self._cache.slots[slot]
        quiet_s = _QUIET_TO_DISPLACE_S if cached.tokens and cached.prompted else _QUIET_S
        return max(0.0, max(self._next_pass, self._cache.last_used + quiet_s) - time.monotonic())

    def run_pass(self) -> bool:
        """Read some more. Returns whether a conversation is now whole, and so ready to be saved."""
        wanted, slot = self._wanted(), self._slot()
        assert wanted and slot is not None
        cached = self._cache.slots[slot]
        try:
            if not cached.unfinished or wanted is not self._reading:
                self._cache.vacate(slot)
                cached.owner, cached.prompt_length, cached.stored = wanted.owner, wanted.prompt_length, 0
                cached.prompted, cached.unfinished, self._reading = False, True, wanted
            start = len(cached.tokens)
            end = min([start + self._rows(start), *(place for place in wanted.places if place > start)])
            self._backend.forward([BatchEntry(slot, wanted.tokens[start:end], 0)])
            cached.tokens += wanted.tokens[start:end]
            if end in wanted.places and self._cache.forgets:
                self._cache.take_checkpoint(slot)
        except Exception:  # nobody asked for this work, so nobody is told; the file stays for a later run
            self._cache.truncate(slot, 0)
            self._tried.add(wanted.path)
        self._next_pass = time.monotonic() + _REST_S
        if whole := cached.unfinished and cached.tokens == wanted.tokens:
            cached.unfinished = False
            self._tried.add(wanted.path)
        return whole

    def _wanted(self) -> Stored | None:
        return next((each for each in self._files.stateless if each.path not in self._tried and self._fits(each)), None)

    def _fits(self, file: Stored) -> bool:
        """The last release knew a model only by its path, size and time, so the tokens may be another model's."""
        size = self._backend.vocabulary_size
        if not (0 < len(file.tokens) <= self._backend.n_ctx and 0 <= min(file.tokens) <= max(file.tokens) < size):
            self._tried.add(file.path)
        return file.path not in self._tried

    def _slot(self) -> int | None:
        """Prefer the slot that is being read into, then an empty one, then one that no request has used."""

        def merit(slot: int) -> tuple[bool, bool, bool]:
            cached = self._cache.slots[slot]
            return cached.unfinished, not cached.tokens, not cached.prompted

        return max(self._cache.idle_slots(), key=merit, default=None)

    def _rows(self, context: int) -> int:
        seconds = partial(self._costs.seconds, context=context)
        return max(1, bisect(range(1, self._backend.max_rows + 1), max(_PASS_S, 2 * seconds(1)), key=seconds))
