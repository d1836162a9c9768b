"""Making each pass's guesses: prompt lookup's first, and then with the votes of every draft source."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from echodraft import _core
from echodraft.backends.base import Logits
from echodraft.drafting.cost import CostModel
from echodraft.drafting.draft import Draft
from echodraft.drafting.lookup import LookupRequest
from echodraft.drafting.rules import KnownNoise
from echodraft.drafting.source import DraftInputs, DraftRequest, DraftSource, Guess


class Proposal(NamedTuple):
    drafts: list[Draft]  # one for each request
    cost: float  # the time that the sources took, in plain passes


class Proposer:
    """A sequence is known by its slot. `prefilled` starts it, `verified` follows each pass, and `release` ends it."""

    def __init__(self, sources: Sequence[DraftSource], target_costs: CostModel) -> None:
        self._sources, self._target_costs = sources, target_costs
        self._mixers: dict[int, LookupRequest] = {}

    def prefilled(self, slot: int, tokens: list[int], inputs: DraftInputs, noise: KnownNoise | None) -> None:
        """`tokens` are lent only for the call."""
        self._mixers[slot] = inputs.lookup.start(tokens, inputs.prediction, inputs.references)
        if noise:
            self._mixers[slot].set_noise(noise)
        for source in self._sources:
            source.start(slot, tokens, inputs)

    def propose(self, requests: Sequence[DraftRequest], curve: _core.CostCurve) -> Proposal:
        """Guess as far as could pay under `curve`. The planner cuts the guesses."""
        guesses = [Guess(request, self._mixers[request.slot], curve) for request in requests]
        cost = 0.0  # lookup takes microseconds, to a pass's milliseconds
        if self._sources:
            pass_seconds = self._target_costs.seconds(len(requests), max(request.length for request in requests))
            started = time.perf_counter()
            for source in self._sources:
                source.vote(guesses, pass_seconds)
            cost = (time.perf_counter() - started) / pass_seconds
        return Proposal([guess.tree for guess in guesses], cost)

    def verified(self, slot: int, tokens: list[int], draft: Draft, logits: Logits) -> None:
        """A pass has checked a draft, and added `tokens`."""
        self._mixers[slot].verified(tokens, draft, logits)
        for source in self._sources:
            source.extend(slot, tokens)

    def release(self, slot: int, *, finished: bool) -> None:
        """The slot is free. Only a `finished` output may be drawn on later."""
        mixer = self._mixers.pop(slot)
        if finished:
            mixer.finish()
