"""The prompt cache: what the model has read stays in its slot, then in RAM and, on request, in files."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from echodraft.decoding.backend import Backend, PassFailed
from echodraft.decoding.conversation import WORTH_KEEPING, Conversation, plan_checkpoints
from echodraft.decoding.generation import Cold, Generation
from echodraft.decoding.prompt_files import PromptFiles, Stored
from echodraft.defaults import CACHE_DIR_MIB
from echodraft.drafting.cost import CostModel
from echodraft.errors import check_integer
from echodraft.files import PathLike

MOST_CHECKPOINTS = 10  # for each conversation
_STORE_EVERY_S = 60  # while it is in use; a state can take gigabytes
_TOKEN_BYTES = 40  # in a list
# Bytes a second, on the low side.
_COPY_SPEED, _FILE_SPEED = 2e9, 3e8


@dataclass(frozen=True)
class CacheSettings:
    ram_mib: int | None = None  # -1 for no limit, and None for the default
    folder: PathLike | None = None
    folder_mib: int = CACHE_DIR_MIB

    def __post_init__(self) -> None:
        if self.ram_mib is not None:
            check_integer("The prompt cache's MiB of RAM (--cache-ram)", self.ram_mib, -1)
        check_integer("The prompt cache's MiB on disk (--cache-dir-size)", self.folder_mib, 1)


class Offer(NamedTuple):
    source: Conversation
    length: int  # the tokens that it spares
    parting: int  # the most that any conversation shares with the prompt, whether or not it can go back there


class PromptCache:
    def __init__(self, backend: Backend, costs: CostModel, ram: float = 0, files: PromptFiles | None = None) -> None:
        """`ram` is the bytes for checkpoints and for conversations that have lost their slots."""
        self._backend, self._costs, self._ram, self._files = backend, costs, ram, files
        self.slots = [Conversation() for _ in range(backend.slots)]
        self.forgets = backend.remembers < backend.n_ctx
        self._parked: list[Conversation] = []  # the longest unused first
        self._next_store = -math.inf

    def choose_slot(self, generation: Generation, free: Sequence[int]) -> int:
        """Prefer the slot with its last turn, then an empty one, then the first."""

        def merit(slot: int) -> tuple[int, bool]:
            held = self.slots[slot]
            shared = held.shared_with(generation.tokens, generation.owner)
            return shared if held.is_continued(shared) else 0, not held.tokens or isinstance(held.owner, Cold)

        return max(free, key=merit)

    def best_offer(self, slot: int, generation: Generation) -> Offer:
        """Find the quickest way to the end of the prompt, counting both copying and reading."""
        own, prompt = self.slots[slot], generation.tokens[:-1]  # the last token is fed for its logits
        shares = {each: each.shared_with(prompt, generation.owner) for each in self._conversations()}
        reaches = {each: each.reach(shared, self._backend.remembers) for each, shared in shares.items()}
        token_s = self._costs.seconds(self._backend.max_rows, len(prompt) // 2) / self._backend.max_rows

        def saving(source: Conversation) -> float:
            return (reaches[source] - reaches[own]) * token_s - self._copy_s(source) if source is not own else 0

        others = [each for each, length in reaches.items() if length >= reaches[own] + WORTH_KEEPING]
        best = max([own, *others], key=saving)
        return Offer(best, reaches[best], max(shares.values()))

    def fill(self, slot: int, generation: Generation, offer: Offer) -> set[int]:
        """Put what is offered in the slot, keeping what that displaces. Returns where to take checkpoints."""
        own, source = self.slots[slot], offer.source
        if source in self._parked:
            self._parked.remove(source)
            if not source.is_continued(source.shared_with(generation.tokens, generation.owner)):
                self._parked.append(source)
        shared = own.shared_with(generation.tokens, generation.owner)
        if len(own.tokens) - shared >= WORTH_KEEPING and not own.is_continued(shared):
            self._park(slot)
        if source is not own and not self._copy(source, slot):  # such as a damaged file
            return self.fill(slot, generation, Offer(own, 0, offer.parting))
        if offer.length < len(own.tokens) > self._backend.remembers and offer.length in own.checkpoints:
            del own.tokens[self._backend.restore(slot, own.checkpoints[offer.length]) :]
        self.truncate(slot, min(offer.length, len(own.tokens)))
        own.owner, own.prompt_length, own.stored = generation.owner, generation.stats.prompt_tokens, False
        self._make_room(0)
        if not self.forgets or not self._ram or isinstance(own.owner, Cold):
            return set()
        places = plan_checkpoints(generation, own, offer.parting)
        if len(own.tokens) in places:
            self.take_checkpoint(slot)
        return places - {len(own.tokens)}

    def truncate(self, slot: int, length: int) -> None:
        held = self.slots[slot]
        del held.tokens[self._backend.truncate(slot, length) :]
        if held.checkpoints and max(held.checkpoints) > len(held.tokens):
            held.checkpoints = {at: state for at, state in held.checkpoints.items() if at <= len(held.tokens)}

    def take_checkpoint(self, slot: int) -> None:
        held = self.slots[slot]
        if len(held.checkpoints) >= MOST_CHECKPOINTS:
            held.drop_a_checkpoint()
        if self._make_room(self._backend.state_bytes(slot, checkpoint=True)):
            held.checkpoints[len(held.tokens)] = self._backend.save(slot, checkpoint=True)

    def used_bytes(self) -> int:
        states = {state for each in (*self.slots, *self._parked) for state in (each.state, *each.checkpoints.values())}
        tokens = sum(len(each.tokens) for each in self._parked)
        return sum(state.nbytes for state in states if state) + _TOKEN_BYTES * tokens

    def seconds_until_store(self) -> float | None:
        """Return how long an idle engine may sleep before `store_one` has work, or None if nothing is unsaved."""
        return max(0.0, self._next_store - time.monotonic()) if any(self._unstored()) else None

    def store_is_due(self) -> bool:
        return self.seconds_until_store() == 0

    def store_one(self) -> None:
        """Start writing a conversation, so that even a crash loses little. For when the model is idle."""
        self._next_store = time.monotonic() + _STORE_EVERY_S
        if self._files and not self._files.busy:
            with suppress(PassFailed, MemoryError):
                self._files.start_writing(self._detached(next(self._unstored()), marking=True))

    def close(self) -> None:
        if self._files:
            self._files.wait()
            for conversation in reversed(list(self._unstored())):
                self._files.write(self._detached(conversation, marking=True))
        self._parked.clear()
        for conversation in self.slots:
            conversation.checkpoints = {}

    def _conversations(self) -> list[Conversation]:
        return [*self.slots, *self._parked, *(self._files.stored if self._files else ())]

    def _unstored(self) -> Iterator[Conversation]:
        for each in (*self.slots, *reversed(self._parked)) if self._files else ():
            if not each.stored and len(each.tokens) >= WORTH_KEEPING and not isinstance(each.owner, Cold):
                yield each

    def _copy_s(self, source: Conversation) -> float:
        if isinstance(source, Stored):
            return source.nbytes / _FILE_SPEED
        if source.state:
            return source.state.nbytes / _COPY_SPEED
        return 2 * self._backend.state_bytes(self.slots.index(source)) / _COPY_SPEED

    def _detached(self, conversation: Conversation, *, marking: bool = False) -> Conversation:
        """Return a copy that needs no slot. `marking` says that it is going to a file."""
        conversation.stored |= marking
        state = conversation.state or self._backend.save(self.slots.index(conversation))
        tokens, checkpoints = list(conversation.tokens), dict(conversation.checkpoints)
        return replace(conversation, tokens=tokens, checkpoints=checkpoints, state=state)

    def _copy(self, source: Conversation, slot: int) -> bool:
        own = self.slots[slot]
        self.truncate(slot, 0)
        copy = self._files.read(source) if self._files and isinstance(source, Stored) else self._detached(source)
        if not copy or not copy.state or self._backend.restore(slot, copy.state) != len(copy.tokens):
            self.truncate(slot, 0)
            return False
        own.tokens, own.checkpoints = copy.tokens, copy.checkpoints
        return True

    def _park(self, slot: int) -> None:
        held = self.slots[slot]
        if isinstance(held.owner, Cold):
            return
        self._parked = [
            each for each in self._parked if not each.is_continued(each.shared_with(held.tokens, held.owner))
        ]
        size = self._backend.state_bytes(slot)
        fits = size <= self._ram and self._make_room(size, from_slots=False)
        writes = bool(self._files and not self._files.busy and not held.stored)
        if fits or writes:
            copy = self._detached(held, marking=writes)
            self._parked += [copy] * fits
            if self._files and writes:
                self._files.start_writing(copy)

    def _make_room(self, size: int, *, from_slots: bool = True) -> bool:
        while size <= self._ram < self.used_bytes() + size:
            fullest = max(self.slots, key=lambda each: len(each.checkpoints))
            if self._parked:
                del self._parked[0]
            elif from_slots and fullest.checkpoints:
                fullest.drop_a_checkpoint()
            else:
                return False
        return size <= self._ram
