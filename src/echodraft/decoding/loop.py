"""One pass of the decoding loop: schedule, draft, run, verify. Plain decoding is the same with empty drafts."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from echodraft.backends.base import Batch, BatchEntry, HiddenStates, Logits, NoRoom, Output, PassFailed
from echodraft.backends.padding import Padding
from echodraft.decoding.batching import Active, Batcher, Part, Slot
from echodraft.decoding.generation import CachePolicy, Generation
from echodraft.decoding.padded_batching import PaddedBatcher
from echodraft.decoding.prompt_cache.cache import PromptCache
from echodraft.decoding.prompt_cache.entry import WORTH_KEEPING, CacheEntry, common_prefix
from echodraft.decoding.sequences import Sequences
from echodraft.drafting.planner import Planner
from echodraft.drafting.proposer import Proposer


class Decoder:
    """Runs up to `backend.slots` generations together, for the scheduler."""

    def __init__(
        self,
        sequences: Sequences,
        planner: Planner,
        vocabulary_size: int,
        prompts: PromptCache | None = None,
        *,
        exact_rows: int | None = None,
        padding: Padding | None = None,
    ) -> None:
        """`exact_rows` and `padding` are the two ways to exact output on a back end that is not batch-invariant."""
        self.sequences, self.backend, self.planner = sequences, sequences.backend, planner
        self.proposer = Proposer(sequences.sources, planner.costs)
        self.prompts = prompts or PromptCache(sequences, planner.costs)
        self._vocabulary_size, self._padding = vocabulary_size, padding
        self._batcher: Batcher | PaddedBatcher
        if padding:
            self._batcher = PaddedBatcher(self.backend, padding)
            self._bypasses_cache = padding.bypasses_cache
        else:
            self._batcher = Batcher(planner.costs, self.backend.max_rows, exact_rows)
            self._bypasses_cache = exact_rows is not None
        self._slots = [Slot(index, entry) for index, entry in enumerate(sequences.slots)]
        self._passes = 0
        self._timed_threads = self.backend.threads

    def free_entries(self) -> list[CacheEntry]:
        """Return what the slots hold that no generation has."""
        return [slot.cache_entry for slot in self._slots if not slot.generation]

    def admit(self, generation: Generation) -> CacheEntry:
        """Give a generation a free slot, and return what that holds. Any copying is left to its first pass."""
        if self._bypasses_cache:
            generation.cache = CachePolicy.BYPASS

        def merit(slot: Slot) -> tuple[int, bool, bool, int]:
            """Prefer the slot with its last turn, an empty one, one that no request filled, and the longest unused."""
            entry = slot.cache_entry
            shared = entry.shared_with(generation)
            return shared if entry.is_continued(shared) else 0, not entry.tokens, not entry.requested, -slot.last_pass

        slot = max((slot for slot in self._slots if not slot.generation), key=merit)
        slot.generation, slot.started = generation, False
        return slot.cache_entry

    def release(self, generation: Generation, *, finished: bool) -> None:
        """Free a generation's slot. Later requests may draw on the output of a `finished` one that keeps history."""
        for slot in self._slots:
            if slot.generation is not generation:
                continue
            if slot.proposing:
                with _failing_alone(generation):
                    self.proposer.release(slot.index, finished=finished and generation.keeps_history)
            slot.generation, slot.proposing = None, False
            if slot.cache_entry.policy is CachePolicy.BYPASS:
                self.sequences.truncate(slot.index, 0)

    def step(self, generations: Collection[Generation]) -> None:
        """Run one pass for generations that have been admitted, are not done, and have the same adapter scales."""
        active = [(slot, slot.generation) for slot in self._slots if slot.generation and slot.generation in generations]
        for slot, generation in active:
            if not slot.started:
                with _failing_alone(generation):
                    self._start(slot, generation, active)
        ready = [(slot, generation) for slot, generation in active if slot.started and not generation.done]
        parts = self._batcher.schedule(ready, has_free_slot=not all(slot.generation for slot in self._slots))
        self._draft(parts, len(active))
        for part, logits, hidden in zip(parts, *self._run(parts), strict=False):
            self._record(part, logits, hidden)

    def can_run(self) -> bool:
        """Try a pass in an empty slot. Some back ends, such as Metal, fail every pass once one has failed."""
        empty = [slot.index for slot in self._slots if not slot.cached]
        if not empty:
            return True  # a pass that fails in the back end empties its slots
        try:
            self.backend.forward(Batch([BatchEntry(empty[0], [0], 1)]))
        except PassFailed:
            return False
        finally:
            self.backend.truncate(empty[0], 0)
        return True

    def _start(self, slot: Slot, generation: Generation, active: Active) -> None:
        """Fill the slot from the prompt cache, unless another is about to prefill much more of the same prompt."""
        match = self.prompts.match(slot.index, generation)
        for other_slot, other in active:
            if other_slot.started and not other.done and other_slot.cache_entry.may_serve(generation):
                shared = common_prefix(other.tokens, generation.tokens[:-1])
                if shared > max(len(other_slot.cached), match.length + WORTH_KEEPING):
                    if self.prompts.needs_checkpoints:
                        other_slot.checkpoints.add(shared - shared % self.prompts.step)
                    return
        slot.checkpoints = self.prompts.restore(slot.index, generation, match)
        slot.started = True
        if not generation.stats.output_tokens:
            generation.stats.cached_tokens = generation.prefilled = len(slot.cached)

    def _draft(self, parts: list[Part], running: int) -> None:
        decoding = [part for part in parts if part.decoding]
        drafting, requests = [], []
        tree_limit = 0 if self._padding else max(self.backend.max_tree_rows - 1, 0)
        for part in decoding:
            with _failing_alone(part.generation):
                longest = self.backend.max_draft if part.draft_room is None else part.draft_room
                if not part.slot.proposing:
                    continue
                request = part.generation.draft_request(part.slot.index, longest, tree_limit)
                if request:
                    drafting.append(part)
                    requests.append(request)
        if not requests:
            return
        rows = sum(len(part.tokens) for part in parts)
        outputs = len([part for part in parts if part.samples])
        room = min(self._batcher.row_limit - rows, self.backend.max_outputs - outputs)
        if self._padding:
            room = min(room, sum(part.width - 1 for part in parts))
        plan = self.planner.plan(
            room,
            _context(parts),
            sequences=len(decoding),
            prefill_rows=rows - len(decoding),
            prefilling=running - len(decoding),
        )
        proposal = self.proposer.propose(requests, plan.curve)
        drafts = plan.cut(proposal.drafts, drafting[0].generation.passes_ahead if len(parts) == 1 else math.inf)
        for part, draft in zip(drafting, drafts, strict=True):
            with _failing_alone(part.generation):
                part.draft = part.generation.usable(draft, self._vocabulary_size) if draft.tokens else draft
            part.generation.passes_ahead -= plan.price(len(part.draft.tokens)) + proposal.cost

    def _run(self, parts: list[Part]) -> Output:
        """Run the pass, making it smaller until it fits. `parts` is left as what was run."""
        while parts:
            batch = Batch([part.entry() for part in parts], parts[0].generation.adapter_scales)
            context, started = _context(parts), time.perf_counter()
            try:
                output = self.sequences.forward(batch)
            except NoRoom:
                lost_tokens = any(len(part.slot.cached) != part.start for part in parts)
                self._shrink(parts)
                if lost_tokens:  # the parts no longer follow what their slots hold
                    break
                continue
            self._note_cost(parts, context, time.perf_counter() - started)
            self._passes += 1
            return output
        return Output([], [])

    def _note_cost(self, parts: list[Part], context: int, seconds: float) -> None:
        if not all(part.generation.stats.output_tokens for part in parts):
            return
        # The cost curve leaves padding out, so it can follow only passes that are padded alike.
        if self._padding and [part.width for part in parts] != [self._padding.width]:
            return
        if self._timed_threads != self.backend.threads:
            self._timed_threads = self.backend.threads
            self.planner.costs.forget_speed()
        self.planner.costs.observe(sum(len(part.tokens) + len(part.draft.tokens) for part in parts), context, seconds)

    def _shrink(self, parts: list[Part]) -> None:
        drafted = max(parts, key=lambda part: len(part.draft.tokens))
        longest = max(parts, key=lambda part: len(part.tokens))
        idle = [slot for slot in self._slots if slot.cached and not slot.generation]
        if drafted.draft.tokens:
            drafted.draft = drafted.draft.first(len(drafted.draft.tokens) // 2)
        elif idle:
            for slot in idle:
                self.sequences.truncate(slot.index, 0)
        elif len(longest.tokens) > 1:
            longest.tokens = longest.tokens[: len(longest.tokens) // 2]
            longest.samples = False
        else:
            parts.pop().generation.finish_reason = "length"

    def _record(self, part: Part, logits: Logits, hidden: HiddenStates) -> None:
        slot, generation = part.slot, part.generation
        slot.last_pass = self._passes
        kept = list(range(len(part.tokens)))
        try:
            if part.samples and not generation.done:
                with _failing_alone(generation):
                    if generation.observer:
                        generation.observer(logits, hidden)
                    kept += [len(part.tokens) + index for index in self._verify(part, part.own_logits(logits))]
        finally:
            self.sequences.accept(slot.index, kept)
        known = part.start + len(part.tokens)
        generation.prefilled = min(known, generation.stats.prompt_tokens)
        if known in slot.checkpoints:
            slot.checkpoints.remove(known)
            with _failing_alone(generation):
                self.prompts.take_checkpoint(slot.index)

    def _verify(self, part: Part, logits: Logits) -> list[int]:
        """Return the drafted tokens whose rows to keep."""
        slot, generation = part.slot, part.generation
        if generation.draft_inputs and not slot.proposing:
            noise = generation.sampler.known_noise()
            self.proposer.prefilled(slot.index, generation.tokens, generation.draft_inputs, noise)
            slot.proposing = True
        chosen, path = generation.verify(part.draft, logits)
        if slot.proposing:
            self.proposer.verified(slot.index, chosen, part.draft, logits)
        return path


def _context(parts: list[Part]) -> int:
    return sum(part.start for part in parts) // len(parts)


@contextmanager
def _failing_alone(generation: Generation) -> Iterator[None]:
    """Keep one generation's failure from the others in its pass."""
    try:
        yield
    except Exception as error:
        generation.error = error
