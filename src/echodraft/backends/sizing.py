"""Choosing the context length and the number of slots, given what a model was trained for and what memory holds."""

from collections.abc import Callable
from typing import NamedTuple

from echodraft.backends.machine import free_memory
from echodraft.config.engine import MOST_CELLS, EngineConfig
from echodraft.errors import EchodraftError
from echodraft.progress import warn_once

LEAST_CONTEXT = 8192  # the default is never cut below this
AMPLE_CONTEXT = 32_768  # for a coding agent. It is the most that is taken up front, and goes before further slots
_SHARE_OF_MEMORY = 0.7  # of what is free once the weights are in; the rest is for the prompt cache and the passes
_STEP = 4096


class Size(NamedTuple):
    n_ctx: int
    slots: int


class Footprint(NamedTuple):
    token_bytes: int  # in the KV cache
    exact: bool


def asked_length(config: EngineConfig, trained: int, *, has_position_table: bool = False) -> int:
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
    cuts, adds_slots = config.n_ctx is None and longest > LEAST_CONTEXT, config.slots is None and lazy
    n_ctx, slots = longest, config.slots or 1
    if cuts or adds_slots:
        footprint = measure()
        room = min(int(_SHARE_OF_MEMORY * free_memory()) // max(footprint.token_bytes, 1), MOST_CELLS)
        if cuts:
            n_ctx = min(max(room // slots // _STEP * _STEP, LEAST_CONTEXT), longest if lazy else AMPLE_CONTEXT, longest)
        if adds_slots and footprint.exact:
            slots = min(max(room // (min(n_ctx, AMPLE_CONTEXT) if cuts else n_ctx), 1), config.most_slots)
            n_ctx = min(n_ctx, room // slots // _STEP * _STEP) if cuts and slots > 1 else n_ctx
    return Size(n_ctx, slots)
