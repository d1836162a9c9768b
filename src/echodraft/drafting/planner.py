"""Sharing one budget of rows among the drafts of a pass."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from echodraft import _core
from echodraft.drafting.cost import CostModel
from echodraft.drafting.rules import Guess

_REFRESH_PASSES = 8


class Guesser(Protocol):
    def _guess(self, cost: _core.CostCurve, limit: int, given: Sequence[int] = ()) -> Guess: ...


class Bid(NamedTuple):
    request: Guesser
    limit: int
    forced: Sequence[int] = ()  # tokens that a grammar leaves no choice about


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
                gain -= (survival + chance) * (self._times[rows] - 1)
                survival = -chance
            if gain > best_gain:
                best_gain, sent = gain, rows
        for _, owner, _ in ranked[:sent]:
            lengths[owner] += 1
        return [guess.first(length) for guess, length in zip(guesses, lengths, strict=True)]

    def _refresh(self, sequences: int, longest: int, context: int) -> None:
        key = (sequences, longest, context.bit_length(), self.costs.observed // _REFRESH_PASSES)
        if key == self._key:
            return
        self._key = key
        self._times = self.costs.curve(sequences, longest, context)
        # As one sequence sees a shared pass: it owes its share of it, and all that its own draft adds.
        self._own_curve = _core.CostCurve([time - 1 + 1 / sequences for time in self._times])
