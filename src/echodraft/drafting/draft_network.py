"""Prompt lookup together with a draft head or a draft model.

The drafter's logits are votes in the mixer, which learns how far to trust them. It runs only for a place where lookup
is unsure and the gain is expected to exceed its measured time. So a pass takes lookup, the drafter, both or neither.
"""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft import _core
from echodraft.drafting.cost import CostModel
from echodraft.drafting.proposer import DraftRequest, LookupProposer, Proposal, Sources
from echodraft.drafting.rules import Draft, KnownNoise

# The acceptance that is expected of the network's tokens at first, and drifts back to. It is as high as good heads
# reach, since a network that is not expected to pay is never run, and so could never show that it does.
_EXPECTED = 0.85
_FIRST_GUESS_WEIGHT = 2  # observations
_FADING, _FADING_A_TOKEN = 0.99, 0.998  # of what was observed; the second gives an unused network another chance
_OPTIMISM = 1.5  # standard errors, so that a few early misses do not stop a network that pays only a little
_FIRST_DEPTH = 2  # places; it grows by one a pass, since the mixer trusts a network until it has seen it miss
_HORIZON = 24  # passes over which reading a prompt, or a long copy that lookup drafted alone, is expected to pay back


# Logits, and the tokens that they are of; None for the whole vocabulary.
_Scores = tuple[NDArray[np.float32], NDArray[np.int32] | None]


class DraftNetwork(Protocol):
    """A network that scores the token after a draft. A sequence is known by its slot."""

    depth: int  # it can score this many places of a draft
    in_order: bool  # whether a place needs a step for each place before it

    def start(self, slot: int, tokens: list[int], *, same_owner: bool) -> None: ...

    def extend(self, slot: int, tokens: list[int]) -> None: ...

    def step_seconds(self, sequences: int, context: int) -> float: ...

    def catch_up_seconds(self, slot: int, place: int) -> float:
        """Return the time that it would take to read the tokens that it has missed."""

    def step(self, drafts: Mapping[int, list[int]]) -> Mapping[int, _Scores]:
        """Score the token after each draft. The logits are valid until the next call."""


@dataclass
class _Sequence:
    owner: Hashable = field(default_factory=object)
    length: int = 0
    uses_network: bool = False
    hits: float = 0.0
    tries: float = 0.0
    forgone: float = 0.0  # the gain passed up while the network was behind

    @property
    def acceptance(self) -> float:
        """An upper confidence bound on the chance that the network's next token is accepted."""
        weight = self.tries + _FIRST_GUESS_WEIGHT
        mean = (self.hits + _FIRST_GUESS_WEIGHT * _EXPECTED) / weight
        return min(mean + _OPTIMISM * math.sqrt(mean * (1 - mean) / weight), max(mean, _EXPECTED))

    def observe(self, probability: float) -> None:
        self.hits, self.tries = self.hits * _FADING + probability, self.tries * _FADING + 1

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self.hits, self.tries = (each * _FADING_A_TOKEN**tokens for each in (self.hits, self.tries))


class NetworkProposer:
    def __init__(self, lookup: LookupProposer, network: DraftNetwork, target_costs: CostModel) -> None:
        self._lookup, self._network, self._target_costs = lookup, network, target_costs
        self._sequences: dict[int, _Sequence] = {}

    def prefilled(self, slot: int, tokens: list[int], sources: Sources, noise: KnownNoise | None) -> None:
        self._lookup.prefilled(slot, tokens, sources, noise)
        same_owner = slot in self._sequences and self._sequences[slot].owner == sources.owner
        sequence = self._sequences[slot] = self._sequences[slot] if same_owner else _Sequence(sources.owner)
        sequence.length, sequence.uses_network, sequence.forgone = len(tokens), sources.draft_model, 0.0
        self._network.start(slot, tokens, same_owner=same_owner)

    def verified(self, slot: int, tokens: list[int]) -> None:
        self._lookup.verified(slot, tokens)
        self._network.extend(slot, tokens)
        self._sequences[slot].advance(len(tokens))

    def release(self, slot: int, *, finished: bool) -> None:
        self._lookup.release(slot, finished=finished)

    def propose(self, draft_requests: Sequence[DraftRequest], curve: _core.CostCurve) -> Proposal:
        drafts = dict(
            zip(
                (draft_request.slot for draft_request in draft_requests),
                self._lookup.propose(draft_requests, curve).drafts,
                strict=True,
            )
        )
        wanting = {
            draft_request.slot: draft_request
            for draft_request in draft_requests
            if self._sequences[draft_request.slot].uses_network
        }
        if not wanting:
            return Proposal(list(drafts.values()), 0.0)
        context = max(self._sequences[slot].length for slot in wanting)
        pass_s, started = self._target_costs.seconds(len(draft_requests), context), time.perf_counter()
        unscored = dict.fromkeys(wanting, 0)  # the first place of each draft that may still be scored
        chances = defaultdict[int, list[float]](list)
        while unscored:
            step_cost = self._network.step_seconds(len(unscored), context) / len(unscored) / pass_s
            wanted = {
                slot: place
                for slot, first in unscored.items()
                if (place := self._place_to_score(wanting[slot], drafts[slot], first, curve, step_cost, pass_s))
                is not None
            }
            places = {slot: unscored[slot] for slot in wanted} if self._network.in_order else wanted
            starts = {slot: drafts[slot].tokens[:place] for slot, place in places.items()}
            for slot, scored in (self._network.step(starts) if starts else {}).items():
                request, draft_request, place = self._lookup.requests[slot], wanting[slot], places[slot]
                request.add_draft_logits(place, *scored)
                drafts[slot] = request.propose(curve, draft_request.limit, draft_request.forced)
                if place == wanted[slot]:
                    chances[slot].append(_probabilities(drafts[slot])[: place + 1][-1])
            unscored = {slot: place + 1 for slot, place in places.items()}
        for slot, each in chances.items():  # one observation, since the mixer learns nothing between a pass's steps
            self._sequences[slot].observe(fmean(each))
        return Proposal(list(drafts.values()), (time.perf_counter() - started) / pass_s)

    def _place_to_score(
        self,
        draft_request: DraftRequest,
        draft: Draft,
        first: int,
        curve: _core.CostCurve,
        step_cost: float,
        pass_s: float,
    ) -> int | None:
        """Return the first place where lookup is unsure, if the network is expected to pay for itself there."""
        sequence, times = self._sequences[draft_request.slot], curve.times
        acceptance = sequence.acceptance
        depth = min(self._network.depth, _FIRST_DEPTH + int(sequence.tries))
        probabilities = _probabilities(draft)[: min(draft_request.limit, curve.longest, depth)]
        places = range(max(first, len(draft_request.forced)), len(probabilities))
        if (place := next((at for at in places if probabilities[at] < acceptance), None)) is None:
            return None
        reached = draft.survival[place - 1] if place else 1.0
        worth, row = reached * _token_time(times, acceptance, step_cost), times[place + 1] - times[place]
        steps = 1 + (place - first) * self._network.in_order
        gain = worth * acceptance - row - max(worth * probabilities[place] - row, 0) - steps * step_cost
        if gain <= 0:
            return None
        if (
            self._network.catch_up_seconds(draft_request.slot, place) / pass_s
            > gain * min(_HORIZON, draft_request.limit) + sequence.forgone
        ):
            sequence.forgone += gain
            return None
        sequence.forgone = 0.0
        return place


def _probabilities(draft: Draft) -> list[float]:
    """Return each token's own probability, and then that of the best one to follow them."""
    before = [1.0, *draft.survival]
    return [survival / earlier for survival, earlier in zip(draft.survival, before, strict=False)] + [
        draft.next_probability
    ]


def _token_time(times: Sequence[float], acceptance: float, step_cost: float) -> float:
    """Return the least time that a token takes, if the network guesses each with this probability."""
    expected = accumulate(acceptance**length for length in range(min(len(times), 8)))
    return min((times[length] + length * step_cost) / tokens for length, tokens in enumerate(expected))
