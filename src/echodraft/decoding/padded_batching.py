"""Choosing the rows of a padded pass. See padding.py."""

from echodraft.backends.base import Backend
from echodraft.backends.padding import Padding, steady_rows
from echodraft.decoding.batching import Active, Part, Slot, prefill_end
from echodraft.decoding.generation import Generation

_SHARED_WIDTHS = 2  # the sequences of a shared pass divide this many widths among them


class PaddedBatcher:
    """A pass either prefills one prompt or decodes. A prompt's last token is decoded, so that its logits are the same
    whether the rest came from the prompt cache or not.
    """

    def __init__(self, backend: Backend, padding: Padding) -> None:
        self._backend, self._padding = backend, padding
        self.row_limit = backend.max_outputs

    def schedule(self, active: Active, *, has_free_slot: bool) -> list[Part]:
        if not active:
            return []
        slot, generation = min(active, key=lambda pair: pair[0].last_pass)
        if _in_prefill(slot, generation):
            return [self._prefill(slot, generation)]
        decoding = {each.index: (each, its) for each, its in active if not _in_prefill(each, its)}
        first = last = slot.index
        if self._padding.shares_passes:
            # Each slot has a KV cache of its own, and llama.cpp runs only neighbours together.
            while first - 1 in decoding and last - first + 1 < self.row_limit:
                first -= 1
            while last + 1 in decoding and last - first + 1 < self.row_limit:
                last += 1
        together = [decoding[index] for index in range(first, last + 1)]
        width = self._width(together)
        return [self._decode(*pair, width, alone=len(together) == 1) for pair in together]

    def _width(self, together: Active) -> int:
        rows = min(_SHARED_WIDTHS * self._padding.width, self.row_limit)
        room = self._backend.n_ctx - max(len(slot.cached) for slot, _ in together)
        return max(1, min(self._padding.width, rows // len(together), room))

    def _prefill(self, slot: Slot, generation: Generation) -> Part:
        cached = len(slot.cached)
        end = prefill_end(slot, generation, min(cached + self._backend.max_rows, generation.stats.prompt_tokens - 1))
        return Part(slot, generation, generation.tokens[cached:end], samples=False)

    def _decode(self, slot: Slot, generation: Generation, width: int, *, alone: bool) -> Part:
        """More than one token is known only if the sequence has lost part of its output from the cache."""
        cached = len(slot.cached)
        usable = steady_rows(self._backend, slot.index, cached, width) if alone else width
        tokens = generation.tokens[cached : cached + usable]
        samples = cached + len(tokens) == len(generation.tokens)
        return Part(slot, generation, tokens, samples, width=width, draft_room=usable - len(tokens))


def _in_prefill(slot: Slot, generation: Generation) -> bool:
    return len(slot.cached) < generation.stats.prompt_tokens - 1
