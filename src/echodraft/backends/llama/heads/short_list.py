"""The tokens that a head scores. Reading the whole output matrix would take most of a step's time."""

from collections.abc import Iterable

import numpy as np

from echodraft.backends.base import DraftLogits, Logits
from echodraft.backends.llama.context import Context

# docs/benchmarks.md has the share of real text that lists of each size cover.
COMMON_TOKENS = 32_768
OWN_TOKENS = 16_384  # at most, for each slot: the latest others that its requests have had or have made likely


class ShortLists:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.ready = False
        self._common: set[int] = set()
        self._places = [dict[int, int]() for _ in context.lengths]  # of each own token, the longest unused first
        self._tokens = np.zeros((len(context.lengths), COMMON_TOKENS + OWN_TOKENS), np.int32)

    def set_common(self, ranked: Iterable[int]) -> None:
        """Take tokens, the commonest first. Lists are used only with our kernels, and for a larger vocabulary."""
        request, size = self._context.request, self._context.model.vocabulary_size
        if not request or self.ready or size <= COMMON_TOKENS + OWN_TOKENS:
            return
        for token in ranked:
            if token < size:
                self._common.add(token)
            if len(self._common) == COMMON_TOKENS:
                break
        common = sorted(self._common)
        for capacity in (COMMON_TOKENS, *[OWN_TOKENS] * len(self._places)):
            request.add_short_list(capacity)
        request.put_in_short_list(0, 0, common, len(common))
        self._tokens[:, : len(common)], self.ready = common, True

    def add(self, slot: int, tokens: Iterable[int], *, forget: bool) -> None:
        if not (self.ready and (request := self._context.request)):
            return
        places = self._places[slot]
        if forget:
            places.clear()
            request.put_in_short_list(1 + slot, 0, [], 0)
        for token in tokens:
            if token in places:
                places[token] = places.pop(token)
            elif token not in self._common:
                places[token] = place = len(places) if len(places) < OWN_TOKENS else places.pop(next(iter(places)))
                self._tokens[slot, len(self._common) + place] = token
                request.put_in_short_list(1 + slot, place, [token], len(places))

    def label(self, slot: int, logits: Logits) -> DraftLogits:
        """Say which tokens a row of the head's last pass has scored."""
        if not (self._context.request and self._context.request.used_short_lists):
            return DraftLogits(logits, None)
        size = len(self._common) + len(self._places[slot])
        return DraftLogits(logits[:size], self._tokens[slot, :size])
