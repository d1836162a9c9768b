"""What an idle engine does for the prompt cache's files, one short piece at a time.

It saves each conversation, so that even a crash loses little. And it prefills the tokens of files whose state cannot be
used, by giving the loop an ordinary request for one pass and then taking it back.
"""

import math
import time
from bisect import bisect
from functools import partial
from pathlib import Path

from echodraft.config.sampling import SamplingParams
from echodraft.decoding.generation import CachePolicy, Generation
from echodraft.decoding.loop import Decoder
from echodraft.decoding.prompt_cache.entry import CacheEntry
from echodraft.decoding.prompt_cache.files import Stored
from echodraft.decoding.samplers.sampler import Sampler

_SAVE_EVERY_S = 60  # while a conversation is in use; a state can take gigabytes
_WRITER_POLL_S = 0.1
# How long the engine must have been idle. Taking a conversation's slot makes its next turn wait for a copy.
_QUIET_S, _QUIET_TO_DISPLACE_S = 1.0, 30.0
# A request that arrives during a pass waits for its end, so a pass takes this long, or as long as two tokens do.
_PASS_S = 0.05
_REST_S = 0.01  # between passes, so that the scheduler sees an idle engine and is free to close


class Housekeeper:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._cache, self._files = decoder, decoder.prompts, decoder.prompts.files
        self._last_request_at = time.monotonic()
        self._next_round_at = self._next_pass_at = -math.inf
        self._round: list[CacheEntry] = []  # what is left of a round of saves
        self._tried: set[Path] = set()  # stateless files

    def note_request(self) -> None:
        self._last_request_at = time.monotonic()

    def seconds_until_work(self) -> float | None:
        """Return how long an idle engine may sleep before there is work, or None if there will be none."""
        if not self._files:
            return None
        if self._files.busy:  # the write may yet fail
            return _WRITER_POLL_S
        unsaved = self._cache.unsaved()
        self._round = [entry for entry in self._round if entry in unsaved]
        if unsaved:
            return 0.0 if self._round else max(0.0, self._next_round_at - time.monotonic())
        free = self._decoder.free_entries()
        if not free or not self._stateless_file():
            return None
        displaces = all(entry.tokens and entry.requested for entry in free)
        quiet_at = self._last_request_at + (_QUIET_TO_DISPLACE_S if displaces else _QUIET_S)
        return max(0.0, max(self._next_pass_at, quiet_at) - time.monotonic())

    def work(self) -> None:
        if self.seconds_until_work() != 0:
            return
        if not self._round:
            self._round = self._cache.unsaved()
            if self._round:
                self._next_round_at = time.monotonic() + _SAVE_EVERY_S
        if self._round:
            self._cache.save(self._round.pop(0))
        elif file := self._stateless_file():
            self._prefill_a_pass(file)

    def _stateless_file(self) -> Stored | None:
        """The first release knew a model only by its path, size and time, so a file's tokens may be another model's."""
        backend = self._decoder.backend
        for file in self._files.stateless if self._files else ():
            if file.path in self._tried:
                continue
            fits_context = 0 < len(file.tokens) <= backend.n_ctx
            if fits_context and min(file.tokens) >= 0 and max(file.tokens) < backend.vocabulary_size:
                return file
            self._tried.add(file.path)
        return None

    def _prefill_a_pass(self, file: Stored) -> None:
        """The slot keeps what the pass has added, so the next request for the same tokens goes on from there."""
        generation = Generation(
            list(file.tokens),
            max_tokens=0,
            sampler=Sampler(SamplingParams(), []),
            end_tokens=(),
            owner=file.owner,
            cache=CachePolicy.REBUILD,
            checkpoints=file.places,
            most_prefill_rows=self._rows_in_a_short_pass(len(file.tokens)),
        )
        entry = self._decoder.admit(generation)
        try:
            self._decoder.step([generation])
        except Exception as error:  # nobody asked for this work, so nobody is told; the file stays for a later run
            generation.error = error
        finally:
            self._decoder.release(generation, finished=False)
        self._next_pass_at = time.monotonic() + _REST_S
        if generation.done:
            self._tried.add(file.path)
        if generation.done and entry.tokens == file.tokens:
            entry.policy, entry.prompt_length = CachePolicy.KEEP, file.prompt_length
            self._next_round_at = -math.inf

    def _rows_in_a_short_pass(self, context: int) -> int:
        seconds = partial(self._decoder.planner.costs.seconds, context=context)
        longest = max(_PASS_S, 2 * seconds(1))
        return max(1, bisect(range(1, self._decoder.backend.max_rows + 1), longest, key=seconds))
