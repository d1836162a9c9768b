"""The tokens that a head scores. Going through the whole output matrix would take most of a step's time."""

from collections.abc import Iterable

import numpy as np

from echodraft.backends.base import Logits
from echodraft.backends.llama.attached_context import AttachedContext
from echodraft.drafting.source import DraftLogits

# docs/benchmarks.md has the share of real text that lists of each size cover.
COMMON_TOKENS = 32_768
OWN_TOKENS = 16_384  # at most, for each slot: the latest others that its requests have had or have made likely


class ShortLists:
    """Our kernels hold the rows of these tokens. List 0 is the common one, and then each slot has its own."""

    def __init__(self, context: AttachedContext) -> None:
        self._hook = context.hook if context.prunes_graph else None
        self._vocabulary_size, slots = context.model.vocabulary_size, context.config.slots
        self.ready = False
        self._common: set[int] = set()
        self._places = [dict[int, int]() for _ in range(slots)]  # of each own token, the longest unused first
        self._tokens = np.zeros((slots, COMMON_TOKENS + OWN_TOKENS), np.int32)

    def set_common(self, ranked: Iterable[int]) -> None:
        """Take tokens, the commonest first. Lists are used only with our kernels, and for a larger vocabulary."""
        if not self._hook or self._vocabulary_size <= COMMON_TOKENS + OWN_TOKENS:
            return
        for token in ranked:
            if token < self._vocabulary_size:
                self._common.add(token)
            if len(self._common) == COMMON_TOKENS:
                break
        common = sorted(self._common)
        self._hook.add_short_list(COMMON_TOKENS)
        for _ in self._places:
            self._hook.add_short_list(OWN_TOKENS)
        self._hook.put_in_short_list(0, 0, common, len(common))
        self._tokens[:, : len(common)] = common
        self.ready = True

    def clear(self, slot: int) -> None:
        if self._hook and self.ready:
            self._places[slot].clear()
            self._hook.put_in_short_list(1 + slot, 0, [], 0)

    def add(self, slot: int, tokens: Iterable[int]) -> None:
        assert self._hook and self.ready
        places = self._places[slot]
        for token in tokens:
            if token in places:
                places[token] = places.pop(token)  # moves it to the end
            elif token not in self._common:
                place = len(places)
                if place == OWN_TOKENS:
                    longest_unused = next(iter(places))
                    place = places.pop(longest_unused)
                places[token] = place
                self._tokens[slot, len(self._common) + place] = token
                self._hook.put_in_short_list(1 + slot, place, [token], len(places))

    def label(self, slot: int, logits: Logits) -> DraftLogits:
        """Say which tokens a row of logits from the lists has scored."""
        size = len(self._common) + len(self._places[slot])
        return DraftLogits(logits[:size], self._tokens[slot, :size])
