"""Passes of one width, for kernels that round differently in passes of different sizes, as a GPU's do.

Every pass that decodes a sequence has the same number of rows, whether they carry drafts or padding. So the same
kernels run on the same shapes, and a token's logits cannot depend on what was drafted.
"""

from dataclasses import dataclass

from echodraft.backends.base import Backend


@dataclass(frozen=True)
class Padding:
    width: int
    shares_passes: bool = True  # if not, sequences take turns, so that none changes another's rounding
    aligns_prefill: bool = False  # whether prompts are prefilled in the same passes, whatever the prompt cache has
    bypasses_cache: bool = False


def steady_rows(backend: Backend, slot: int, length: int, width: int) -> int:
    """Count the first rows of a padded pass after `length` tokens that plain decoding would compute in the same way.

    It would give each a pass of its own, which reaches further. Attention splits its sums by the size of the cache, so
    that pass must end before the cache grows.
    """
    end = length + width
    return min(width, 1 + max(backend.cache_edge(slot, end) - end, 0))
