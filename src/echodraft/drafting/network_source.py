"""What a draft head and a draft model share: running a network only where that is expected to pay.

It runs for a place where lookup is unsure and the gain should exceed its measured time. So a pass takes lookup, the
network, both or neither.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean

from echodraft.drafting.draft import Draft
from echodraft.drafting.source import DraftInputs, DraftLogits, DraftSource, Guess

# The acceptance that is expected of the network's tokens at first, and drifts back to. It is as high as good heads
# reach, since a network that is not expected to pay is never run, and so could never show that it does.
_EXPECTED = 0.85
_FIRST_GUESS_WEIGHT = 2  # observations
_FADING, _FADING_A_TOKEN = 0.99, 0.998  # of what was observed; the second gives an unused network another chance
_OPTIMISM = 1.5  # standard errors, so that a few early misses do not stop a network that pays only a little
_FIRST_DEPTH = 2  # places; it grows by one a pass, since the mixer trusts a network until it has seen it miss
_HORIZON = 24  # passes over which prefilling a prompt, or a long copy that lookup drafted alone, should pay back


@dataclass
class _Record:
    """How the network has done in one slot."""

    owner: Hashable = field(default_factory=object)
    enabled: bool = False
    hits: float = 0.0
    tries: float = 0.0
    forgone: float = 0.0  # the gain that was lost while the network was behind

    @property
    def acceptance(self) -> float:
        """An upper confidence bound on the chance that the network's next token is accepted."""
        weight = self.tries + _FIRST_GUESS_WEIGHT
        mean = (self.hits + _FIRST_GUESS_WEIGHT * _EXPECTED) / weight
        return min(mean + _OPTIMISM * math.sqrt(mean * (1 - mean) / weight), max(mean, _EXPECTED))

    def observe(self, probability: float) -> None:
        self.hits = self.hits * _FADING + probability
        self.tries = self.tries * _FADING + 1

    def fade(self, tokens: int) -> None:
        self.hits *= _FADING_A_TOKEN**tokens
        self.tries *= _FADING_A_TOKEN**tokens


class NetworkSource(DraftSource):
    depth: int  # it can score this many places of a draft
    in_order: bool  # whether a place needs a step for each place before it

    def __init__(self) -> None:
        self._records = defaultdict[int, _Record](_Record)

    @abstractmethod
    def begin(self, slot: int, tokens: list[int], *, same_owner: bool) -> None:
        """Start a request. Unless the slot's last one had the same owner, nothing of that may be used."""

    @abstractmethod
    def step_seconds(self, sequences: int, context: int) -> float: ...

    @abstractmethod
    def score(self, drafts: Mapping[int, list[int]]) -> Mapping[int, DraftLogits]:
        """Score the token after each slot's draft. The logits are valid until the next call."""

    def catch_up_seconds(self, slot: int, place: int) -> float:
        """Return the time that it would take to prefill the tokens that it has missed."""
        return 0.0

    def start(self, slot: int, tokens: list[int], inputs: DraftInputs) -> None:
        same_owner = self._records[slot].owner == inputs.owner
        if not same_owner:
            self._records[slot] = _Record(inputs.owner)
        self._records[slot].enabled = inputs.uses_networks
        self._records[slot].forgone = 0.0
        self.begin(slot, tokens, same_owner=same_owner)

    def extend(self, slot: int, tokens: list[int]) -> None:
        self._records[slot].fade(len(tokens))

    def vote(self, guesses: Sequence[Guess], pass_seconds: float) -> None:
        by_slot = {guess.request.slot: guess for guess in guesses if self._records[guess.request.slot].enabled}
        context = max((guess.request.length for guess in by_slot.values()), default=0)
        unscored = dict.fromkeys(by_slot, 0)  # the first place of each draft that may still be scored
        chances = defaultdict[int, list[float]](list)
        while unscored:
            step_cost = self.step_seconds(len(unscored), context) / len(unscored) / pass_seconds
            wanted = {}
            for slot, first in unscored.items():
                place = self._place_to_score(by_slot[slot], first, step_cost, pass_seconds)
                if place is not None:
                    wanted[slot] = place
            if not wanted:
                break
            places = {slot: unscored[slot] for slot in wanted} if self.in_order else wanted
            drafts = {slot: by_slot[slot].chain.tokens[:place] for slot, place in places.items()}
            for slot, scores in self.score(drafts).items():
                guess, place = by_slot[slot], places[slot]
                guess.vote(drafts[slot], scores)
                if place == wanted[slot]:
                    chances[slot].append(_probabilities(guess.chain)[: place + 1][-1])
            unscored = {slot: place + 1 for slot, place in places.items()}
        for slot, each in chances.items():  # one observation, since the mixer learns nothing between a pass's steps
            self._records[slot].observe(fmean(each))

    def _place_to_score(self, guess: Guess, first: int, step_cost: float, pass_seconds: float) -> int | None:
        """Return the first place where lookup is unsure, if the network is expected to pay for itself there."""
        request, draft, times = guess.request, guess.chain, guess.curve.times
        record = self._records[request.slot]
        acceptance = record.acceptance
        depth = min(self.depth, _FIRST_DEPTH + int(record.tries))
        probabilities = _probabilities(draft)[: min(request.limit, guess.curve.longest, depth)]
        places = range(max(first, len(request.forced)), len(probabilities))
        place = next((at for at in places if probabilities[at] < acceptance), None)
        if place is None:
            return None
        reached = draft.survival[place - 1] if place else 1.0
        token_worth = reached * _token_time(times, acceptance, step_cost)
        row_cost = times[place + 1] - times[place]
        gain_of_lookup = max(token_worth * probabilities[place] - row_cost, 0)
        steps = 1 + place - first if self.in_order else 1
        gain = token_worth * acceptance - row_cost - gain_of_lookup - steps * step_cost
        if gain <= 0:
            return None
        catch_up_cost = self.catch_up_seconds(request.slot, place) / pass_seconds
        if catch_up_cost > gain * min(_HORIZON, request.limit) + record.forgone:
            record.forgone += gain
            return None
        record.forgone = 0.0
        return place


def _probabilities(draft: Draft) -> list[float]:
    """Return each token's own probability, and then that of the best one to follow them."""
    before = [1.0, *draft.survival]
    own = [survival / earlier for survival, earlier in zip(draft.survival, before, strict=False)]
    return [*own, draft.next_probability]


def _token_time(times: Sequence[float], acceptance: float, step_cost: float) -> float:
    """Return the least time that a token takes, if the network guesses each with this probability."""
    expected = accumulate(acceptance**length for length in range(min(len(times), 8)))
    return min((times[length] + length * step_cost) / tokens for length, tokens in enumerate(expected))
