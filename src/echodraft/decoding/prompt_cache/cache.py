"""The prompt cache: what the model has prefilled stays in its slot, then in RAM and, on request, in files."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from echodraft.backends.base import PassFailed, State
from echodraft.decoding.generation import CachePolicy, Generation
from echodraft.decoding.prompt_cache.entry import WORTH_KEEPING, CacheEntry, plan_checkpoints
from echodraft.decoding.prompt_cache.files import PromptFiles, Stored
from echodraft.decoding.prompt_cache.ram import Ram
from echodraft.decoding.sequences import Sequences
from echodraft.drafting.cost import CostModel

MOST_CHECKPOINTS = 10  # for each conversation
# Bytes a second, on the low side.
_COPY_SPEED, _FILE_SPEED = 2e9, 3e8


class Match(NamedTuple):
    source: CacheEntry
    length: int  # the tokens of the prompt that need no prefill
    divergence: int  # the most that any conversation shares with the prompt, whether or not it can go back there


class PromptCache:
    """`match` finds the best start for a prompt, and `restore` puts it in a slot. What that displaces is kept by
    `insert`, and `ram.evict` makes room for it.
    """

    def __init__(
        self,
        sequences: Sequences,
        costs: CostModel,
        ram: float = 0,
        files: PromptFiles | None = None,
        *,
        aligned: bool = False,
    ) -> None:
        """`ram` is the bytes for checkpoints and for conversations that have lost their slots.

        If it is `aligned`, it offers only what went through the very passes that the prompt would get without it.
        """
        self._sequences, self._backend, self._slots = sequences, sequences.backend, sequences.slots
        self._costs = costs
        self.ram, self.files = Ram(ram, self._slots), files
        self.step = self._backend.max_rows if aligned else 1  # matches and checkpoints lie at multiples of this
        self.needs_checkpoints = self._backend.window < self._backend.n_ctx

    def match(self, slot: int, generation: Generation) -> Match:
        """Find the quickest way to the end of the prompt, counting both copying and prefill."""
        own = self._slots[slot]
        most = len(generation.tokens) - 1  # the last token is fed for its logits
        entries = [*self._slots, *self.ram.entries, *(self.files.stored if self.files else ())]
        shares = {entry: min(entry.shared_with(generation), most) for entry in entries}
        reaches = {entry: self._reach(entry, shared, generation) for entry, shared in shares.items()}
        token_s = self._costs.seconds(self._backend.max_rows, most // 2) / self._backend.max_rows

        def saving(source: CacheEntry) -> float:
            return 0 if source is own else (reaches[source] - reaches[own]) * token_s - self._copy_seconds(source)

        others = [entry for entry, length in reaches.items() if length >= reaches[own] + WORTH_KEEPING]
        best = max([own, *others], key=saving)
        return Match(best, reaches[best], max(shares.values()))

    def restore(self, slot: int, generation: Generation, match: Match) -> set[int]:
        """Put a match in the slot, keeping what that displaces. Returns where the prefill should take checkpoints."""
        own, source = self._slots[slot], match.source
        if source in self.ram.entries:
            self.ram.entries.remove(source)
            if not source.is_continued(source.shared_with(generation)):
                self.ram.entries.append(source)  # as the last used
        shared = own.shared_with(generation)
        if len(own.tokens) - shared >= WORTH_KEEPING and not own.is_continued(shared):
            self.insert(slot)
        length = match.length
        if source is not own and not self._copy(source, slot):  # such as a damaged file
            length = 0
        goes_back = length < len(own.tokens)
        beyond_window = len(own.tokens) > self._backend.window
        if goes_back and beyond_window and length in own.checkpoints:
            self._restore_state(slot, own.checkpoints[length], own.tokens, source)
        self._sequences.truncate(slot, min(length, len(own.tokens)))
        own.assign_to(generation)
        self.ram.evict(0)
        if not self.needs_checkpoints or not self.ram.limit or generation.cache is CachePolicy.BYPASS:
            return set()
        places = plan_checkpoints(generation, own, match.divergence, self.step)
        if len(own.tokens) in places:
            self.take_checkpoint(slot)
        return places - {len(own.tokens)}

    def insert(self, slot: int) -> None:
        """Keep a copy of a slot's conversation in RAM and in a file, as far as each has room."""
        entry = self._slots[slot]
        if not entry.worth_keeping:
            return
        self.ram.entries = [each for each in self.ram.entries if not each.is_obsoleted_by(entry)]
        fits = self.ram.evict(self._sequences.state_bytes(slot), from_slots=False)
        writes = self.files is not None and not self.files.busy and entry in self.unsaved()
        if not fits and not writes:
            return
        copy = self._detached(entry)
        if fits:
            self.ram.entries.append(copy)
        if self.files and writes:
            self.files.start_writing(copy)
            copy.saved_length = entry.saved_length = len(entry.tokens)

    def take_checkpoint(self, slot: int) -> None:
        entry = self._slots[slot]
        if len(entry.checkpoints) >= MOST_CHECKPOINTS:
            entry.drop_a_checkpoint()
        if self.ram.evict(self._sequences.state_bytes(slot, checkpoint=True)):
            entry.checkpoints[len(entry.tokens)] = self._sequences.save(slot, checkpoint=True)

    def unsaved(self) -> list[CacheEntry]:
        """List the conversations that no file holds whole, the last used first."""
        entries = [*self._slots, *reversed(self.ram.entries)]
        for lost in self.files.take_lost() if self.files else ():
            for entry in entries:
                if (entry.owner, entry.tokens) == (lost.owner, lost.tokens):
                    entry.saved_length = 0
        return [entry for entry in entries if entry.worth_keeping and entry.saved_length < len(entry.tokens)]

    def save(self, entry: CacheEntry) -> None:
        """Start writing a conversation to a file. If it cannot be copied now, it stays unsaved."""
        assert self.files
        with suppress(PassFailed, MemoryError):
            self.files.start_writing(self._detached(entry))
            entry.saved_length = len(entry.tokens)

    def check_integrity(self) -> None:
        """Raise an AssertionError unless every entry agrees with its states, and with the back end."""
        for slot, entry in enumerate(self._slots):
            assert entry.state is None and len(entry.tokens) == self._backend.length(slot), f"slot {slot}"
        for entry in self.ram.entries:
            assert entry.state and entry.state.length == len(entry.tokens) and not entry.state.checkpoint
            assert entry.worth_keeping
        for entry in (*self._slots, *self.ram.entries):
            assert len(entry.checkpoints) <= MOST_CHECKPOINTS
            for place, state in entry.checkpoints.items():
                assert state.checkpoint and state.length == place and place <= len(entry.tokens)
                assert place % self.step == 0
        # The tokens of the newest entry are not counted until it is in.
        assert self.ram.used_bytes() <= self.ram.limit or len(self.ram.entries) == 1

    def summary(self) -> str:
        limit = self.ram.limit
        in_ram = "no limit in RAM" if limit == math.inf else f"up to {int(limit) >> 20:,} MiB of RAM"
        return f"{in_ram}, and {self.files.summary()}" if self.files else in_ram

    def close(self) -> None:
        """Save what no file holds, and free the RAM."""
        if self.files:
            self.files.wait()
            for entry in reversed(self.unsaved()):
                self.save(entry)
                self.files.wait()
        self.ram.entries.clear()
        for entry in self._slots:
            entry.checkpoints = {}

    def _reach(self, entry: CacheEntry, shared: int, generation: Generation) -> int:
        if self.step > 1:
            shared = entry.aligned(shared, generation.stats.prompt_tokens, self.step)
        return entry.reach(shared, self._backend.window)

    def _copy_seconds(self, source: CacheEntry) -> float:
        if isinstance(source, Stored):
            return source.nbytes / _FILE_SPEED
        if source.state:
            return source.state.nbytes / _COPY_SPEED
        return 2 * self._sequences.state_bytes(self._slots.index(source)) / _COPY_SPEED

    def _detached(self, entry: CacheEntry) -> CacheEntry:
        """Return a copy that needs no slot."""
        state = entry.state or self._sequences.save(self._slots.index(entry))
        return replace(entry, tokens=list(entry.tokens), checkpoints=dict(entry.checkpoints), state=state)

    def _copy(self, source: CacheEntry, slot: int) -> bool:
        self._sequences.truncate(slot, 0)
        copy = self.files.read(source) if self.files and isinstance(source, Stored) else self._detached(source)
        if not copy or not copy.state or not self._restore_state(slot, copy.state, copy.tokens, source):
            return False
        self._slots[slot].checkpoints = copy.checkpoints
        return True

    def _restore_state(self, slot: int, state: State, tokens: list[int], source: CacheEntry) -> bool:
        """Restore a state of `source`. If the back end refuses it, `source` never matches again."""
        if self._sequences.restore(slot, state, tokens):
            return True
        if source in self.ram.entries:
            self.ram.entries.remove(source)
        elif self.files and isinstance(source, Stored):
            if len(source.tokens) > self._backend.n_ctx:  # a run with a larger context can still use it
                self.files.forget([source.path])
            else:
                self.files.drop_state(source)
        return False
