"""Choosing the context length, given what a model was trained for."""

from collections.abc import Callable

from echodraft.defaults import MOST_CELLS, N_CTX
from echodraft.errors import EchodraftError
from echodraft.progress import warn_once


def context_length(asked: int | None, trained: int, slots: int, has_position_table: Callable[[], bool]) -> int:
    """`asked` is None for the default, and 0 for the trained length. `trained` is 0 if the model does not say."""
    if not asked:
        return min(trained or N_CTX, N_CTX if asked is None else MOST_CELLS // slots)
    if asked > trained > 0:
        cause = f"The context (-c, n_ctx) is {asked:,} tokens, and this model was trained for {trained:,}"
        if has_position_table():
            raise EchodraftError(f"{cause}, past which it cannot run.")
        warn_once(f"{cause}. Past that, its answers get worse.")
    return asked
