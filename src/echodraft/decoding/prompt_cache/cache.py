"""The prompt cache: what the model has read stays in its slot, then in RAM and, on request, in files."""

import math
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from echodraft.backends.base import Backend, PassFailed, State
from echodraft.decoding.generation import Cold, Generation
from echodraft.decoding.prompt_cache.entry import WORTH_KEEPING, CacheEntry, plan_checkpoints
from echodraft.decoding.prompt_cache.files import PromptFiles, Stored
from echodraft.decoding.prompt_cache.rereading import Rereader
from echodraft.drafting.cost import CostModel

MOST_CHECKPOINTS = 10  # for each conversation
_STORE_EVERY_S = 60  # while it is in use; a state can take gigabytes
_WRITER_POLL_S = 0.1
_TOKEN_BYTES = 40  # in a list
# Bytes a second, on the low side.
_COPY_SPEED, _FILE_SPEED = 2e9, 3e8


class Offer(NamedTuple):
    source: CacheEntry
    length: int  # the tokens that it spares
    divergence: int  # the most that any conversation shares with the prompt, whether or not it can go back there


class PromptCache:
    def __init__(
        self,
        backend: Backend,
        costs: CostModel,
        ram: float = 0,
        files: PromptFiles | None = None,
        *,
        aligned: bool = False,
    ) -> None:
        """`ram` is the bytes for checkpoints and for conversations that have lost their slots.

        If it is `aligned`, it offers only what went through the very passes that the prompt would get without it.
        """
        self._step = backend.max_rows if aligned else 1
        self._backend, self._costs, self._ram, self._files = backend, costs, ram, files
        self.slots = [CacheEntry() for _ in range(backend.slots)]
        self.forgets = backend.window < backend.n_ctx
        self._offloaded: list[CacheEntry] = []  # the longest unused first
        self.last_used = time.monotonic()  # by a request
        self._users = weakref.WeakValueDictionary[int, Generation]()  # each slot's latest
        self._next_store = -math.inf
        self._storing: list[CacheEntry] = []  # what is left of a round of saves
        self._rereader = Rereader(self, files, backend, costs) if files else None

    def summary(self) -> str:
        in_ram = "no limit in RAM" if self._ram == math.inf else f"up to {int(self._ram) >> 20:,} MiB of RAM"
        return f"{in_ram}, and {self._files.summary()}" if self._files else in_ram

    def choose_slot(self, generation: Generation, free: Sequence[int]) -> int:
        """Prefer the slot with its last turn, then an empty one, then the first."""

        def merit(slot: int) -> tuple[int, bool]:
            cached = self.slots[slot]
            shared = cached.shared_with(generation.tokens, generation.owner)
            return shared if cached.is_continued(shared) else 0, not cached.tokens or isinstance(cached.owner, Cold)

        self._users[chosen := max(free, key=merit)] = generation
        return chosen

    def idle_slots(self) -> list[int]:
        """Return those that no generation needs. A stream that waits for its reader still needs its own."""
        return [slot for slot in range(len(self.slots)) if self._is_idle(slot)]

    def best_offer(self, slot: int, generation: Generation) -> Offer:
        """Find the quickest way to the end of the prompt, counting both copying and reading."""
        own, prompt = self.slots[slot], generation.tokens[:-1]  # the last token is fed for its logits
        shares = {each: each.shared_with(prompt, generation.owner) for each in self._cache_entries()}
        reaches = {each: self._reach(each, shared, generation) for each, shared in shares.items()}
        token_s = self._costs.seconds(self._backend.max_rows, len(prompt) // 2) / self._backend.max_rows

        def saving(source: CacheEntry) -> float:
            return (reaches[source] - reaches[own]) * token_s - self._copy_s(source) if source is not own else 0

        others = [each for each, length in reaches.items() if length >= reaches[own] + WORTH_KEEPING]
        best = max([own, *others], key=saving)
        return Offer(best, reaches[best], max(shares.values()))

    def fill(self, slot: int, generation: Generation, offer: Offer) -> set[int]:
        """Put what is offered in the slot, keeping what that displaces. Returns where to take checkpoints."""
        own, source = self.slots[slot], offer.source
        if source in self._offloaded:
            self._offloaded.remove(source)
            if not source.is_continued(source.shared_with(generation.tokens, generation.owner)):
                self._offloaded.append(source)
        shared = own.shared_with(generation.tokens, generation.owner)
        if len(own.tokens) - shared >= WORTH_KEEPING and not own.is_continued(shared):
            self._offload(slot)
        if source is not own and not self._copy(source, slot):  # such as a damaged file
            return self.fill(slot, generation, Offer(own, 0, offer.divergence))
        if offer.length < len(own.tokens) > self._backend.window and offer.length in own.checkpoints:
            del own.tokens[self._restore(slot, own.checkpoints[offer.length], source) :]
        self.truncate(slot, min(offer.length, len(own.tokens)))
        own.owner, own.prompt_length = generation.owner, generation.stats.prompt_tokens
        own.stored, own.prompted, own.unfinished, own.one_off = 0, True, False, generation.one_off
        self._make_room(0)
        if not self.forgets or not self._ram or isinstance(own.owner, Cold):
            return set()
        places = plan_checkpoints(generation, own, offer.divergence, self._step)
        if len(own.tokens) in places:
            self.take_checkpoint(slot)
        return places - {len(own.tokens)}

    def truncate(self, slot: int, length: int) -> None:
        """Keep at most `length` tokens. The loop calls this after every pass, and so clears a cold one's last too."""
        cached = self.slots[slot]
        if cached.prompted:
            self.last_used = time.monotonic()
        del cached.tokens[self._backend.truncate(slot, 0 if self._is_spent(slot) else length) :]
        if cached.checkpoints and max(cached.checkpoints) > len(cached.tokens):
            cached.checkpoints = {at: state for at, state in cached.checkpoints.items() if at <= len(cached.tokens)}

    def vacate(self, slot: int) -> None:
        self._offload(slot)
        self.slots[slot].prompted = False
        self.truncate(slot, 0)

    def checkpoint_before(self, length: int) -> int:
        """Return the last place up to `length` where a checkpoint may be taken."""
        return length // self._step * self._step

    def take_checkpoint(self, slot: int) -> None:
        cached = self.slots[slot]
        if len(cached.checkpoints) >= MOST_CHECKPOINTS:
            cached.drop_a_checkpoint()
        if self._make_room(self._backend.state_bytes(slot, checkpoint=True)):
            cached.checkpoints[len(cached.tokens)] = self._backend.save(slot, checkpoint=True)

    def used_bytes(self) -> int:
        states = {
            state for each in (*self.slots, *self._offloaded) for state in (each.state, *each.checkpoints.values())
        }
        tokens = sum(len(each.tokens) for each in self._offloaded)
        return sum(state.nbytes for state in states if state) + _TOKEN_BYTES * tokens

    def seconds_until_store(self) -> float | None:
        """Return how long an idle engine may sleep before `store_one` has work, or None if it will have none."""
        if any(map(self._is_spent, range(len(self.slots)))):
            return 0.0
        if not self._files or not self._rereader:
            return None
        if self._files.busy:  # the write may yet fail
            return _WRITER_POLL_S
        self._notice_lost_files()
        if unstored := list(self._unstored()):
            self._storing = [each for each in self._storing if each in unstored]
            return 0.0 if self._storing else max(0.0, self._next_store - time.monotonic())
        self._storing = []
        return self._rereader.seconds_until_pass()

    def store_is_due(self) -> bool:
        return self.seconds_until_store() == 0

    def store_one(self) -> None:
        """Do one short piece of an idle engine's work.

        First, cancelled cold requests are cleared. Then each unsaved conversation starts on its way to a file, so that
        even a crash loses little. Last, files whose state cannot be used are read again.
        """
        for slot in filter(self._is_spent, range(len(self.slots))):
            self.truncate(slot, 0)
        if not self._files or not self._rereader or not self.store_is_due():
            return
        if not self._storing:
            self._storing = list(self._unstored())
            if self._storing:
                self._next_store = time.monotonic() + _STORE_EVERY_S
            elif self._rereader.run_pass():
                self._next_store = -math.inf
        if self._storing:
            cache_entry = self._storing.pop(0)
            with suppress(PassFailed, MemoryError):
                self._files.start_writing(self._detached(cache_entry))
                cache_entry.stored = len(cache_entry.tokens)

    def wait_for_writer(self) -> None:
        if self._files:
            self._files.wait()

    def close(self) -> None:
        if self._files:
            self._files.wait()
            self._notice_lost_files()
            for cache_entry in reversed(list(self._unstored())):
                with suppress(PassFailed, MemoryError):
                    self._files.write(self._detached(cache_entry))
                    cache_entry.stored = len(cache_entry.tokens)
        self._storing = []
        self._offloaded.clear()
        for cache_entry in self.slots:
            cache_entry.checkpoints = {}

    def _reach(self, cache_entry: CacheEntry, shared: int, generation: Generation) -> int:
        if self._step > 1:
            shared = cache_entry.aligned(shared, generation.stats.prompt_tokens, self._step)
        return cache_entry.reach(shared, self._backend.window)

    def _cache_entries(self) -> list[CacheEntry]:
        return [*self.slots, *self._offloaded, *(self._files.stored if self._files else ())]

    def _is_idle(self, slot: int) -> bool:
        return (user := self._users.get(slot)) is None or user.done

    def _is_spent(self, slot: int) -> bool:
        """Tell whether a slot still has what a cold request read, though that request has ended."""
        return isinstance(self.slots[slot].owner, Cold) and bool(self.slots[slot].tokens) and self._is_idle(slot)

    def _unstored(self) -> Iterator[CacheEntry]:
        for each in (*self.slots, *reversed(self._offloaded)):
            if each.worth_keeping and each.stored < len(each.tokens):
                yield each

    def _notice_lost_files(self) -> None:
        for file in self._files.take_lost() if self._files else ():
            for each in (*self.slots, *self._offloaded):
                if (each.owner, each.tokens) == (file.owner, file.tokens):
                    each.stored = 0

    def _copy_s(self, source: CacheEntry) -> float:
        if isinstance(source, Stored):
            return source.nbytes / _FILE_SPEED
        if source.state:
            return source.state.nbytes / _COPY_SPEED
        return 2 * self._backend.state_bytes(self.slots.index(source)) / _COPY_SPEED

    def _detached(self, cache_entry: CacheEntry) -> CacheEntry:
        """Return a copy that needs no slot."""
        state = cache_entry.state or self._backend.save(self.slots.index(cache_entry))
        tokens, checkpoints = list(cache_entry.tokens), dict(cache_entry.checkpoints)
        return replace(cache_entry, tokens=tokens, checkpoints=checkpoints, state=state)

    def _copy(self, source: CacheEntry, slot: int) -> bool:
        own = self.slots[slot]
        self.truncate(slot, 0)
        copy = self._files.read(source) if self._files and isinstance(source, Stored) else self._detached(source)
        if not copy or not copy.state or self._restore(slot, copy.state, source) != len(copy.tokens):
            self.truncate(slot, 0)
            return False
        own.tokens, own.checkpoints = copy.tokens, copy.checkpoints
        return True

    def _restore(self, slot: int, state: State, source: CacheEntry) -> int:
        """Restore a state of `source`. If the back end refuses it, `source` is never offered again."""
        try:
            length = self._backend.restore(slot, state)
        except KeyError:  # a file that lacks one of the buffers
            length = self._backend.truncate(slot, 0)
        if length != state.length and source in self._offloaded:
            self._offloaded.remove(source)
        elif length != state.length and self._files and isinstance(source, Stored):
            if len(source.tokens) > self._backend.n_ctx:  # a run with a larger context can still use it
                self._files.forget([source.path])
            else:
                self._files.drop_state(source)
        return length

    def _offload(self, slot: int) -> None:
        cached = self.slots[slot]
        if not cached.worth_keeping:
            return
        self._offloaded = [
            each for each in self._offloaded if not each.is_continued(each.shared_with(cached.tokens, cached.owner))
        ]
        size = self._backend.state_bytes(slot)
        fits = size <= self._ram and self._make_room(size, from_slots=False)
        self._notice_lost_files()
        writes = bool(self._files and not self._files.busy and cached.stored < len(cached.tokens))
        if fits or writes:
            copy = self._detached(cached)
            self._offloaded += [copy] * fits
            if self._files and writes:
                self._files.start_writing(copy)
                copy.stored = cached.stored = len(cached.tokens)

    def _make_room(self, size: int, *, from_slots: bool = True) -> bool:
        while size <= self._ram < self.used_bytes() + size:
            fullest = max(self.slots, key=lambda each: len(each.checkpoints))
            if self._offloaded:
                del self._offloaded[0]
            elif from_slots and fullest.checkpoints:
                fullest.drop_a_checkpoint()
            else:
                return False
        return size <= self._ram
