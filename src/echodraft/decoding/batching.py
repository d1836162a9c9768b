"""Choosing the rows of a pass: a token for each sequence that decodes, and chunks of the prompts in prefill."""

from bisect import bisect
from dataclasses import dataclass, field
from functools import partial

from echodraft.backends.base import BatchEntry, Logits
from echodraft.decoding.generation import CachePolicy, Generation
from echodraft.decoding.prompt_cache.entry import CacheEntry
from echodraft.drafting.cost import CostModel
from echodraft.drafting.draft import NO_DRAFT, Draft

# How long a pass with prefill may take, in passes that only decode.
SHARED_PASS = 4  # if others are waiting on it for their next token
LONE_PASS = 16  # if a newcomer could take a free slot
_FEWEST_PREFILL_ROWS = 4


@dataclass
class Slot:
    index: int
    cache_entry: CacheEntry
    generation: Generation | None = None
    started: bool = False  # whether it has been given what the prompt cache has of its generation
    proposing: bool = False  # whether the proposer knows of its generation
    checkpoints: set[int] = field(default_factory=set)  # still to be taken
    last_pass: int = 0

    @property
    def cached(self) -> list[int]:
        return self.cache_entry.tokens


@dataclass
class Part:
    """One generation's part of a pass."""

    slot: Slot
    generation: Generation
    tokens: list[int]  # known tokens that the back end lacks
    samples: bool  # whether they reach the end of what is known, so that the pass gives it a token
    draft: Draft = NO_DRAFT
    width: int = 0  # the rows that it is padded to, if it is
    draft_room: int | None = None  # in a padded part

    def __post_init__(self) -> None:
        self.start = len(self.slot.cached)

    @property
    def decoding(self) -> bool:
        return self.samples and len(self.tokens) == 1 and self.generation.stats.output_tokens > 0

    def entry(self) -> BatchEntry:
        """Padding passes for drafted tokens that are never accepted. It repeats a token, and so needs few experts."""
        tokens = self.tokens + self.draft.tokens
        if not self.width:
            known = len(self.tokens)
            parents = [*range(-1, known - 1), *(known + parent for parent in self.draft.parents)]
            outputs = 1 + len(self.draft.tokens) if self.samples else 0
            return BatchEntry(self.slot.index, tokens, outputs, parents=parents if self.draft.parents else None)
        tokens += [tokens[-1]] * (self.width - len(tokens))
        return BatchEntry(self.slot.index, tokens, self.width, drafted=self.width - len(self.tokens))

    def own_logits(self, logits: Logits) -> Logits:
        """Return the rows of its last known token and of its draft."""
        return logits[len(self.tokens) - 1 : len(self.tokens) + len(self.draft.tokens)] if self.width else logits


Active = list[tuple[Slot, Generation]]


def prefill_end(slot: Slot, generation: Generation, furthest: int) -> int:
    """Return where a slot's next pass ends: at its next checkpoint, or where the generation or the pass is limited."""
    cached = len(slot.cached)
    limits = [furthest, *(place for place in slot.checkpoints if place > cached)]
    if generation.most_prefill_rows:
        limits.append(cached + generation.most_prefill_rows)
    return min(limits)


@dataclass(frozen=True)
class Batcher:
    """`exact_rows` is for kernels that round alike only up to that many rows. Passes then stay within it, and each
    prompt is prefilled alone, from its start and in fixed steps, so that nothing around it can change its rounding.
    """

    costs: CostModel
    max_rows: int
    exact_rows: int | None

    @property
    def row_limit(self) -> int:
        return min(self.max_rows, self.exact_rows or self.max_rows)

    def schedule(self, active: Active, *, has_free_slot: bool) -> list[Part]:
        prompts, decoding = Active(), Active()
        for slot, generation in active:
            in_prefill = len(slot.cached) < generation.stats.prompt_tokens
            (prompts if in_prefill else decoding).append((slot, generation))
        if prompts and self.exact_rows:
            return [self._next_part(*prompts[0], self.max_rows)]
        # Those that have waited longest go first, and prompts in the order of how little they have left.
        decoding.sort(key=lambda pair: pair[0].last_pass)
        prompts.sort(key=lambda pair: len(pair[1].tokens) - len(pair[0].cached))
        room = self.row_limit
        # Nobody watches a batch's rows, and a rebuild limits its own passes.
        is_watched = any(generation.cache in (CachePolicy.KEEP, CachePolicy.BYPASS) for _, generation in active)
        if prompts and is_watched and (decoding or has_free_slot):
            room = min(room, self._prefill_limit(len(decoding), len(prompts[0][0].cached)))
        parts = []
        for slot, generation in decoding + prompts:
            if room > 0:
                parts.append(self._next_part(slot, generation, room))
                room -= len(parts[-1].tokens)
        return sorted(parts, key=lambda part: part.slot.index)

    def _next_part(self, slot: Slot, generation: Generation, room: int) -> Part:
        cached, prompt_end = len(slot.cached), generation.stats.prompt_tokens
        end = prompt_end if self.exact_rows and cached < prompt_end else len(generation.tokens)
        end = prefill_end(slot, generation, min(end, cached + room))
        return Part(slot, generation, generation.tokens[cached:end], samples=end == len(generation.tokens))

    def _prefill_limit(self, decoding: int, context: int) -> int:
        seconds = partial(self.costs.seconds, context=context)
        longest = seconds(max(decoding, 1)) * (SHARED_PASS if decoding else LONE_PASS)
        rows = bisect(range(1, self.max_rows + 1), longest, key=seconds)
        return max(rows, decoding + _FEWEST_PREFILL_ROWS)
