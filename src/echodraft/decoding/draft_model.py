"""A small model as one more proposer, beside prompt lookup.

Its logits are votes in the mixer, which learns how far to trust them. It runs only for a place where lookup is unsure
and the gain is expected to exceed its measured time. So a pass takes lookup, the model, both or neither.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from echodraft import _core
from echodraft.decoding.backend import Backend, Feed, Logits
from echodraft.drafting.cost import CostModel
from echodraft.drafting.proposer import Ask, LookupProposer, Proposal, Sources
from echodraft.drafting.rules import Guess, KnownNoise

_EXPECTED = 0.6  # the acceptance probability that a request expects of advised tokens at first, and drifts back to
_LEARNING, _DRIFT = 0.05, 0.01
_HORIZON = 24  # passes over which reading a prompt, or a long copy that lookup drafted alone, is expected to pay back


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)  # what the draft model has read
    owner: object = None
    agreed: int = 0  # how much of `held` is known to begin `tokens`
    acceptance: float = _EXPECTED
    forgone: float = 0.0  # the gain passed up while it was behind


class ModelProposer(LookupProposer):
    def __init__(self, backend: Backend, costs: CostModel, target_costs: CostModel) -> None:
        super().__init__()
        self.backend, self.costs = backend, costs
        self._target_costs = target_costs
        self._sequences = [_Sequence() for _ in range(backend.slots)]
        self._advising: set[int] = set()

    def prefilled(self, slot: int, tokens: list[int], sources: Sources, noise: KnownNoise | None) -> None:
        super().prefilled(slot, tokens, sources, noise)
        last = self._sequences[slot]
        if last.owner != sources.owner:
            last.held.clear()
        self._sequences[slot] = _Sequence(list(tokens), last.held, sources.owner)
        (self._advising.add if sources.draft_model else self._advising.discard)(slot)

    def verified(self, slot: int, tokens: list[int]) -> None:
        super().verified(slot, tokens)
        sequence = self._sequences[slot]
        sequence.tokens += tokens
        sequence.acceptance += _DRIFT * (_EXPECTED - sequence.acceptance)

    def propose(self, asks: Sequence[Ask], curve: _core.CostCurve) -> Proposal:
        guesses = dict(zip((ask.slot for ask in asks), super().propose(asks, curve).guesses, strict=True))
        wanting = {ask.slot: ask for ask in asks if ask.slot in self._advising}
        if not wanting:
            return Proposal(list(guesses.values()), 0.0)
        context = max(len(self._sequences[slot].tokens) for slot in wanting)
        pass_s, started = self._target_costs.seconds(len(asks), context), time.perf_counter()
        places = {slot: len(ask.forced) for slot, ask in wanting.items()}  # the first that may still be advised
        while places:
            row_cost = self.costs.seconds(len(places), context) / len(places) / pass_s
            places = {
                slot: place
                for slot, first in places.items()
                if (place := self._place_to_advise(wanting[slot], guesses[slot], first, curve, row_cost, pass_s))
                is not None
            }
            for slot, logits in self._read({slot: guesses[slot].tokens[:place] for slot, place in places.items()}):
                self.requests[slot].advise(places[slot], logits)
                guesses[slot] = self.requests[slot].guess(curve, wanting[slot].limit, wanting[slot].forced)
                sequence = self._sequences[slot]
                sequence.acceptance += _LEARNING * (_probabilities(guesses[slot])[places[slot]] - sequence.acceptance)
            places = {slot: place + 1 for slot, place in places.items()}
        return Proposal(list(guesses.values()), (time.perf_counter() - started) / pass_s)

    def _place_to_advise(
        self, ask: Ask, guess: Guess, first: int, curve: _core.CostCurve, row_cost: float, pass_s: float
    ) -> int | None:
        sequence, times = self._sequences[ask.slot], curve.times
        probabilities = _probabilities(guess)[: min(ask.limit, curve.longest)]
        place = next((at for at in range(first, len(probabilities)) if probabilities[at] < sequence.acceptance), None)
        if place is None:
            return None
        reached = guess.survival[place - 1] if place else 1.0
        worth, row = reached * _token_time(times, sequence.acceptance, row_cost), times[place + 1] - times[place]
        gain = worth * sequence.acceptance - row - max(worth * probabilities[place] - row, 0) - row_cost
        if gain <= 0:
            return None
        unread = len(sequence.tokens) + place - self._agreed(sequence)
        catching_up = (
            self.costs.seconds(unread, len(sequence.tokens)) - self.costs.seconds(1, len(sequence.tokens))
        ) / pass_s
        if catching_up > gain * min(_HORIZON, ask.limit) + sequence.forgone:
            sequence.forgone += gain
            return None
        sequence.forgone = 0.0
        return place

    def _agreed(self, sequence: _Sequence) -> int:
        most = min(len(sequence.held), len(sequence.tokens))
        while sequence.agreed < most and sequence.held[sequence.agreed] == sequence.tokens[sequence.agreed]:
            sequence.agreed += 1
        return sequence.agreed

    def _read(self, drafts: dict[int, list[int]]) -> list[tuple[int, Logits]]:
        """Bring the draft model to the end of each draft. The logits are valid until its next pass."""
        feeds = []
        for slot, draft in sorted(drafts.items()):
            sequence = self._sequences[slot]
            kept, text = self._agreed(sequence), sequence.tokens + draft
            while kept < min(len(sequence.held), len(text)) and sequence.held[kept] == text[kept]:
                kept += 1
            del sequence.held[self.backend.truncate(slot, min(kept, len(text) - 1)) :]
            sequence.agreed = min(sequence.agreed, len(sequence.held))
            share = self.backend.max_rows // len(drafts)
            while len(text) - len(sequence.held) > share:
                self._run([Feed(slot, text[len(sequence.held) : -1][: self.backend.max_rows], 0)])
            feeds.append(Feed(slot, text[len(sequence.held) :], 1))
        return [(feed.slot, rows[0]) for feed, rows in zip(feeds, self._run(feeds), strict=True)] if feeds else []

    def _run(self, feeds: list[Feed]) -> list[Logits]:
        started, context = time.perf_counter(), len(self._sequences[feeds[0].slot].held)
        logits = self.backend.forward(feeds)
        self.costs.observe(sum(len(feed.tokens) for feed in feeds), context, time.perf_counter() - started)
        for feed in feeds:
            self._sequences[feed.slot].held += feed.tokens
        return logits


def _probabilities(guess: Guess) -> list[float]:
    """Return each token's own probability, and then that of the best one to follow them."""
    before = [1.0, *guess.survival]
    return [survival / earlier for survival, earlier in zip(guess.survival, before, strict=False)] + [
        guess.next_probability
    ]


def _token_time(times: Sequence[float], acceptance: float, row_cost: float) -> float:
    """Return the least time that a token takes, if the draft model guesses each with this probability."""
    expected = accumulate(acceptance**length for length in range(min(len(times), 8)))
    return min((times[length] + length * row_cost) / tokens for length, tokens in enumerate(expected))
