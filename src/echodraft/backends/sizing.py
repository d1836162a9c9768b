"""Sharing out the free memory: the context length and the number of slots, and what is left for the prompt cache."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, runtime_checkable

from echodraft.config.engine import CACHE_RAM_MIB, MOST_CELLS, EngineConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.machine import free_memory
from echodraft.util.progress import warn_once

LEAST_CONTEXT = 8192  # the default is never cut below this
AMPLE_CONTEXT = 32_768  # for a coding agent. It is the most that is taken up front, and goes before further slots
# Shares of what is free once the weights are in. The caches have one budget, and the rest is for the passes.
_BUDGET = 0.9
_MOST_FOR_KV_CACHE, _MOST_FOR_PROMPT_CACHE = 0.7, 0.5
_STEP = 4096


class Size(NamedTuple):
    n_ctx: int
    slots: int


class Footprint(NamedTuple):
    token_bytes: int  # in the KV cache
    exact: bool


@runtime_checkable
class FillsLazily(Protocol):
    def promised_bytes(self) -> int:
        """Count the memory that the KV cache will take as it fills, and that the system still counts as free."""


def requested_length(config: EngineConfig, trained: int, *, has_position_table: bool = False) -> int:
    """Return the context length before any cut for memory. `trained` is 0 if the model does not say."""
    if not config.n_ctx:
        return min(trained or LEAST_CONTEXT, MOST_CELLS // (config.slots or 1))
    if config.n_ctx > trained > 0:
        cause = f"The context (-c, n_ctx) is {config.n_ctx:,} tokens, and this model was trained for {trained:,}"
        if has_position_table:
            raise EchodraftError(f"{cause}, past which it cannot run.")
        if not (config.rope_freq_scale or config.rope_freq_base):
            warn_once(f"{cause}. Past that, its answers get worse.")
    return config.n_ctx


def fitted_size(config: EngineConfig, longest: int, measure: Callable[[], Footprint], *, lazy: bool) -> Size:
    """Choose what the configuration leaves open. A `lazy` KV cache takes memory only as it fills."""
    may_cut_context = config.n_ctx is None and longest > LEAST_CONTEXT
    may_add_slots = config.slots is None and lazy
    n_ctx, slots = longest, config.slots or 1
    if not may_cut_context and not may_add_slots:
        return Size(n_ctx, slots)
    footprint = measure()
    cells = min(kv_cache_bytes(config) // max(footprint.token_bytes, 1), MOST_CELLS)

    def context_for(count: int) -> int:
        return cells // count // _STEP * _STEP

    if may_cut_context:
        most = longest if lazy else min(longest, AMPLE_CONTEXT)
        n_ctx = min(max(context_for(slots), LEAST_CONTEXT), most)
    if may_add_slots and footprint.exact:
        needed = min(n_ctx, AMPLE_CONTEXT) if may_cut_context else n_ctx
        slots = min(max(cells // needed, 1), config.most_slots)
        if may_cut_context and slots > 1:
            n_ctx = min(n_ctx, context_for(slots))
    return Size(n_ctx, slots)


def prompt_cache_bytes(config: EngineConfig, backends: Iterable[object]) -> float:
    """Return the prompt cache's limit in RAM. By default, it has what the back ends' KV caches leave of the budget."""
    if config.cache_ram is not None:
        return math.inf if config.cache_ram < 0 else config.cache_ram << 20
    promised = sum(backend.promised_bytes() for backend in backends if isinstance(backend, FillsLazily))
    free = free_memory()
    left = int(_BUDGET * free) - promised
    if left <= 0:
        warn_once(
            f"A full context takes {promised / 1e9:.1f} GB and {free / 1e9:.1f} GB of memory is free, so the prompt "
            "cache gets none. Lower -c or -np, or give --cache-ram."
        )
        return 0
    return min(left, int(_MOST_FOR_PROMPT_CACHE * free), CACHE_RAM_MIB << 20)


def kv_cache_bytes(config: EngineConfig) -> int:
    """A prompt cache of a given size comes out of the budget first, up to its own largest share."""
    free = free_memory()
    for_prompts = min(max(config.cache_ram or 0, 0) << 20, _MOST_FOR_PROMPT_CACHE * free)
    return int(min(_MOST_FOR_KV_CACHE * free, _BUDGET * free - for_prompts))
