"""What the decoding loop needs from anything that guesses tokens, and prompt lookup in that role."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from echodraft import _core
from echodraft.drafting.lookup import Lookup, LookupRequest
from echodraft.drafting.rules import Draft, KnownNoise


@dataclass(frozen=True)
class Sources:
    """What one request's guesses may draw on, beside its prompt."""

    lookup: Lookup
    prediction: Sequence[int] | None = None
    references: Sequence[Sequence[int]] = ()
    draft_model: bool = True  # whether to use a draft model or head, if one is loaded
    owner: Hashable = None  # its KV cache is reused only between requests of one owner


class DraftRequest(NamedTuple):
    """One sequence's wish for a draft."""

    slot: int
    limit: int
    forced: Sequence[int] = ()  # tokens that a grammar leaves no choice about


class Proposal(NamedTuple):
    drafts: list[Draft]  # one for each ask
    cost: float  # the time that making them took, in plain passes


class Proposer(Protocol):
    """A sequence is known by its slot. `prefilled` starts it, `verified` follows each pass, and `release` ends it."""

    def prefilled(self, slot: int, tokens: list[int], sources: Sources, noise: KnownNoise | None) -> None:
        """The model has read `tokens`. They are lent only for the call."""

    def propose(self, draft_requests: Sequence[DraftRequest], curve: _core.CostCurve) -> Proposal:
        """Guess as far as could pay under `curve`. The planner cuts the guesses."""

    def verified(self, slot: int, tokens: list[int]) -> None:
        """A pass has added `tokens`."""

    def release(self, slot: int, *, finished: bool) -> None:
        """The slot is free. Only a `finished` output may be drawn on later."""


class LookupProposer:
    def __init__(self) -> None:
        self.requests: dict[int, LookupRequest] = {}

    def prefilled(self, slot: int, tokens: list[int], sources: Sources, noise: KnownNoise | None) -> None:
        self.requests[slot] = sources.lookup.start(tokens, sources.prediction, sources.references)
        if noise:
            self.requests[slot].set_noise(noise)

    def propose(self, draft_requests: Sequence[DraftRequest], curve: _core.CostCurve) -> Proposal:
        drafts = [
            self.requests[draft_request.slot].propose(curve, draft_request.limit, draft_request.forced)
            for draft_request in draft_requests
        ]
        return Proposal(drafts, 0.0)  # microseconds, to a pass's milliseconds

    def verified(self, slot: int, tokens: list[int]) -> None:
        self.requests[slot].extend(tokens)

    def release(self, slot: int, *, finished: bool) -> None:
        request = self.requests.pop(slot)
        if finished:
            request.finish()
