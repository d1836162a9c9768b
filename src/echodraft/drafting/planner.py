"""Sharing one budget of rows among the drafts of a pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from echodraft import _core
from echodraft.drafting.cost import CostModel
from echodraft.drafting.rules import Guess

_REFRESH_PASSES = 8
_CAUTION = 0.5  # time lost to plain decoding counts this much more than time won


class Guesser(Protocol):
    def _guess(self, cost: _core.CostCurve, limit: int, given: Sequence[int] = ()) -> Guess: ...


class Bid(NamedTuple):
    request: Guesser
    limit: int
    forced: Sequence[int] = ()  # tokens that a grammar leaves no choice about
    lead: float = math.inf  # how many passes its drafts have put it ahead of plain decoding


class Planner:
    """Chooses the drafts that give a pass the most expected tokens per second."""

    def __init__(self, costs: CostModel, longest: int, *, rewinds: bool = True) -> None:
        self.costs = costs
        self.longest = longest
        self._rewinds = rewinds
        self._key = (0, 0, 0, 0)
        self._times = [1.0]
        self._own_curve = _core.CostCurve(self._times)

    def plan(self, bids: Sequence[Bid], sequences: int, room: int, context: int) -> list[Guess]:
        """Return a draft for each bid, for a pass of `sequences` rows that has `room` for as many more."""
        self._refresh(sequences, min(room, self.longest), context)
        guesses = [bid.request._guess(self._own_curve, bid.limit, bid.forced) for bid in bids]
        # A guess's chances only fall, so the likeliest tokens of all are a prefix of each guess.
        ranked = sorted(
            (-chance, owner, place)
            for owner, guess in enumerate(guesses)
            for place, chance in enumerate(guess.survival)
        )[: len(self._times) - 1]
        lengths, gain, best_gain, survival = [0] * len(bids), 0.0, 0.0, 1.0
        sent = 0
        # Try every length: kernels work in tiles, so four rows can cost less than three.
        for rows, (chance, owner, place) in enumerate(ranked, 1):
            gain += guesses[owner].savings[place] - (self._times[rows] - self._times[rows - 1])
            if not self._rewinds:  # a rejection here means feeding the kept tokens again in the next pass
                gain -= (survival + chance) * self.price(rows)
                survival = -chance
            worth = gain
            if sequences == 1 and worth > best_gain:
                worth -= _CAUTION * _shortfall(guesses[0].survival[:rows], self.price(rows) - max(bids[0].lead, 0))
            if worth > best_gain:
                best_gain, sent = worth, rows
        for _, owner, _ in ranked[:sent]:
            lengths[owner] += 1
        return [guess.first(length) for guess, length in zip(guesses, lengths, strict=True)]

    def price(self, drafted: int) -> float:
        """Return the time that this many drafted tokens add to the pass just planned, in passes."""
        return self._times[drafted] - 1

    def _refresh(self, sequences: int, longest: int, context: int) -> None:
        key = (sequences, longest, context.bit_length(), self.costs.observed // _REFRESH_PASSES)
        if key == self._key:
            return
        self._key = key
        self._times = self.costs.curve(sequences, longest, context)
        # As one sequence sees a shared pass: it owes its share of it, and all that its own draft adds.
        least = min(self._times)
        share = least / sequences
        if sequences > 1:
            # A pass that one sequence skips still runs for the others. Beyond its row, that saves time only if another
            # request takes its slot, or it would have been the last to end.
            row = min((self._times[-1] - least) / max(len(self._times) - 1, 1), share)
            share = row + (share - row) / (1 + _CAUTION)
        own = [time - least + share for time in self._times]
        self._own_curve = _core.CostCurve([min(own), *own[1:]])


def _shortfall(survival: Sequence[float], needed: float) -> float:
    """Return by how much the number of accepted tokens is expected to fall short of `needed`."""
    return sum((1 - chance) * min(needed - place, 1) for place, chance in enumerate(survival) if place < needed)
