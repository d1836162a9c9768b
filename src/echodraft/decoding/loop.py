"""One pass of the decoding loop: schedule, draft, run, record. Plain decoding is the same with empty drafts."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from echodraft.backends.base import Backend, BatchEntry, Logits, NoRoom, PassFailed
from echodraft.backends.padding import Padding
from echodraft.decoding.batching import Active, Batcher, Part, Slot
from echodraft.decoding.generation import Cold, Generation
from echodraft.decoding.padded_batching import PaddedBatcher
from echodraft.decoding.prompt_cache.cache import PromptCache
from echodraft.decoding.prompt_cache.entry import WORTH_KEEPING, common_prefix
from echodraft.drafting.planner import Planner
from echodraft.drafting.proposer import Proposer


class Decoder:
    """Runs up to `backend.slots` generations together, for the scheduler."""

    def __init__(
        self,
        backend: Backend,
        proposer: Proposer,
        planner: Planner,
        vocabulary_size: int,
        exact_rows: int | None = None,
        prompts: PromptCache | None = None,
        padding: Padding | None = None,
    ) -> None:
        self.backend = backend
        self.proposer = proposer
        self.planner = planner
        self.padding = padding
        self._bypasses_cache = bool(exact_rows)
        self.prompts = prompts or PromptCache(backend, planner.costs)
        self._vocabulary_size = vocabulary_size
        self._batcher = (
            PaddedBatcher(backend, padding) if padding else Batcher(planner.costs, backend.max_rows, exact_rows)
        )
        self._slots = [Slot(index, cache_entry) for index, cache_entry in enumerate(self.prompts.slots)]
        self._passes = 0
        self._timed_threads = backend.threads

    def admit(self, generation: Generation) -> None:
        """Give a generation a free slot. This is quick: any copying is left to its first pass."""
        if self._bypasses_cache:
            generation.owner = Cold()
        free = sorted((slot for slot in self._slots if not slot.generation), key=lambda slot: slot.last_pass)
        slot = self._slots[self.prompts.choose_slot(generation, [slot.index for slot in free])]
        slot.generation, slot.started = generation, False

    def release(self, generation: Generation, *, finished: bool) -> None:
        """Free a generation's slot. Later requests may draw on the output of a `finished` one that keeps history."""
        for slot in self._slots:
            if slot.generation is generation:
                if slot.proposing:
                    with _failing_alone(generation):
                        self.proposer.release(slot.index, finished=finished and generation.keeps_history)
                slot.generation, slot.proposing = None, False

    def step(self, generations: Collection[Generation]) -> None:
        """Run one pass for generations that have been admitted and are not done."""
        active = [(slot, slot.generation) for slot in self._slots if slot.generation and slot.generation in generations]
        for slot, generation in active:
            if not slot.started:
                with _failing_alone(generation):
                    self._start(slot, generation, active)
        ready = [(slot, each) for slot, each in active if slot.started and not each.done]
        parts = self._batcher.schedule(ready, has_free_slot=not all(slot.generation for slot in self._slots))
        self._draft(parts, len(active))
        for part, logits in zip(parts, self._run(parts), strict=False):
            self._record(part, logits)

    def can_run(self) -> bool:
        """Try a pass in an empty slot. Some back ends, such as Metal, fail every pass once one has failed."""
        if not (empty := [slot.index for slot in self._slots if not slot.cached]):
            return True  # a pass that fails in the back end empties its slots
        try:
            self.backend.forward([BatchEntry(empty[0], [0], 1)])
        except PassFailed:
            return False
        finally:
            self.backend.truncate(empty[0], 0)
        return True

    def _start(self, slot: Slot, generation: Generation, active: Active) -> None:
        """Fill the slot from the prompt cache, unless another is about to read much more of the same prompt."""
        offer = self.prompts.best_offer(slot.index, generation)
        for other, reader in active:
            if other.started and reader.owner == generation.owner and not reader.done:
                shared = common_prefix(reader.tokens, generation.tokens[:-1])
                if shared > max(len(other.cached), offer.length + WORTH_KEEPING):
                    if self.prompts.forgets:
                        other.checkpoints.add(self.prompts.checkpoint_before(shared))
                    return
        slot.checkpoints = self.prompts.fill(slot.index, generation, offer)
        slot.started = True
        if not generation.stats.output_tokens:
            generation.stats.cached_tokens = generation.prefilled = len(slot.cached)

    def _draft(self, parts: list[Part], running: int) -> None:
        decoding = [part for part in parts if part.decoding]
        asking, draft_requests = [], []
        for part in decoding:
            with _failing_alone(part.generation):
                longest = self.backend.max_draft if part.draft_room is None else part.draft_room
                draft_request = part.generation.draft_request(part.slot.index, longest) if part.slot.proposing else None
                if draft_request:
                    asking.append(part)
                    draft_requests.append(draft_request)
        if not draft_requests:
            return
        rows = sum(len(part.tokens) for part in parts)
        room = min(self._batcher.row_limit - rows, self.backend.max_outputs - sum(part.yields for part in parts))
        if self.padding:
            room = min(room, sum(part.width - 1 for part in parts))
        plan = self.planner.plan(
            room,
            _context(parts),
            sequences=len(decoding),
            prefill_rows=rows - len(decoding),
            prefilling=running - len(decoding),
        )
        proposed, cost = self.proposer.propose(draft_requests, plan.curve)
        drafts = plan.cut(proposed, asking[0].generation.lead if len(parts) == 1 else math.inf)
        for part, draft in zip(asking, drafts, strict=True):
            with _failing_alone(part.generation):
                part.draft = part.generation.usable(draft, self._vocabulary_size) if draft.tokens else draft
            part.generation.lead -= plan.price(len(part.draft.tokens)) + cost

    def _run(self, parts: list[Part]) -> list[Logits]:
        """Run the pass, making it smaller until it fits. `parts` is left as what was run."""
        while parts:
            entries = [part.entry() for part in parts]
            started = time.perf_counter()
            try:
                logits = self.backend.forward(entries)
            except BaseException as error:
                before = [len(part.slot.cached) for part in parts]
                for part in parts:
                    self.prompts.truncate(part.slot.index, len(part.slot.cached))
                if not isinstance(error, NoRoom):
                    raise
                self._shrink(parts)
                if before != [len(part.slot.cached) for part in parts]:  # the parts no longer follow what is held
                    return []
                continue
            # The cost curve leaves padding out, so it can follow only passes that are padded alike.
            padded_alike = not self.padding or [part.width for part in parts] == [self.padding.width]
            if padded_alike and all(part.generation.stats.output_tokens for part in parts):
                rows = sum(len(part.tokens) + len(part.draft.tokens) for part in parts)
                if self._timed_threads != self.backend.threads:
                    self._timed_threads = self.backend.threads
                    self.planner.costs.forget_speed()
                self.planner.costs.observe(rows, _context(parts), time.perf_counter() - started)
            self._passes += 1
            return logits
        return []

    def _shrink(self, parts: list[Part]) -> None:
        drafted = max(parts, key=lambda part: len(part.draft.tokens))
        longest = max(parts, key=lambda part: len(part.tokens))
        if drafted.draft.tokens:
            drafted.draft = drafted.draft.first(len(drafted.draft.tokens) // 2)
        elif idle := [slot for slot in self._slots if slot.cached and not slot.generation]:
            for slot in idle:
                self.prompts.truncate(slot.index, 0)
        elif len(longest.tokens) > 1:
            longest.tokens, longest.yields = longest.tokens[: len(longest.tokens) // 2], False
        else:
            parts.pop().generation.finish_reason = "length"

    def _record(self, part: Part, logits: Logits) -> None:
        slot, generation = part.slot, part.generation
        known = len(slot.cached) + len(part.tokens)
        accepted_before, kept = generation.stats.accepted, known
        slot.cached.extend(part.tokens + part.draft.tokens)
        slot.last_pass = self._passes
        try:
            if part.yields and not generation.done:
                with _failing_alone(generation):
                    self._verify(part, part.own_logits(logits))
            kept += generation.stats.accepted - accepted_before
            if part.draft.tokens and generation.finish_reason and not generation.ended_by_model:
                kept = min(kept, len(generation.tokens) - 1)  # plain decoding would not have fed the last token
        finally:
            self.prompts.truncate(slot.index, kept)
        generation.prefilled = min(known, generation.stats.prompt_tokens)
        if known in slot.checkpoints:
            slot.checkpoints.remove(known)
            with _failing_alone(generation):
                self.prompts.take_checkpoint(slot.index)

    def _verify(self, part: Part, logits: Logits) -> None:
        slot, generation = part.slot, part.generation
        if generation.sources and not slot.proposing:
            self.proposer.prefilled(slot.index, generation.tokens, generation.sources, generation.sampler.known_noise())
            slot.proposing = True
        chosen = generation.verify(part.draft, logits)
        if slot.proposing:
            self.proposer.verified(slot.index, chosen)


def _context(parts: list[Part]) -> int:
    return sum(len(part.slot.cached) for part in parts) // len(parts)


@contextmanager
def _failing_alone(generation: Generation) -> Iterator[None]:
    """Keep one generation's failure from the others in its pass."""
    try:
        yield
    except Exception as error:
        generation.error = error
