"""What the decoding loop needs from anything that guesses tokens, and prompt lookup in that role."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft import _core
from echodraft.drafting.lookup import Lookup, LookupRequest
from echodraft.drafting.rules import Guess


@dataclass(frozen=True)
class Sources:
    """What one request's guesses may draw on, beside its prompt."""

    lookup: Lookup
    prediction: Sequence[int] | None = None
    references: Sequence[Sequence[int]] = ()


class Ask(NamedTuple):
    """One sequence's wish for a draft."""

    slot: int
    limit: int
    forced: Sequence[int] = ()  # tokens that a grammar leaves no choice about


class Proposer(Protocol):
    """A sequence is known by its slot. `prefilled` starts it, `verified` follows each pass, and `release` ends it."""

    def prefilled(self, slot: int, tokens: list[int], sources: Sources) -> None:
        """The model has read `tokens`. They are lent only for the call."""

    def token_cost(self) -> float:
        """Return the time that proposing one more token takes, in plain passes."""

    def propose(self, asks: Sequence[Ask], curve: _core.CostCurve) -> list[Guess]:
        """Return a guess for each ask, as long as could pay under `curve`. The planner cuts them."""

    def verified(self, slot: int, tokens: list[int], logits: NDArray[np.float32]) -> None:
        """A pass has added `tokens`. `logits` has their rows, then those of rejected guesses, and is lent too."""

    def release(self, slot: int, *, finished: bool) -> None:
        """The slot is free. Only a `finished` output may be drawn on later."""


class LookupProposer:
    def __init__(self) -> None:
        self._requests: dict[int, LookupRequest] = {}

    def prefilled(self, slot: int, tokens: list[int], sources: Sources) -> None:
        self._requests[slot] = sources.lookup.start(tokens, sources.prediction, sources.references)

    def token_cost(self) -> float:
        return 0.0  # a few microseconds, to a pass's milliseconds

    def propose(self, asks: Sequence[Ask], curve: _core.CostCurve) -> list[Guess]:
        return [self._requests[ask.slot].guess(curve, ask.limit, ask.forced) for ask in asks]

    def verified(self, slot: int, tokens: list[int], logits: NDArray[np.float32]) -> None:
        self._requests[slot].extend(tokens)

    def release(self, slot: int, *, finished: bool) -> None:
        request = self._requests.pop(slot)
        if finished:
            request.finish()
