"""Drafting for a batch whose rows must all advance by the same number of tokens, as in transformers."""

import math
from collections.abc import Sequence

from echodraft import _core
from echodraft.drafting.drafter import Drafter
from echodraft.drafting.planner import Bid, Planner
from echodraft.drafting.rules import Guess


class Lockstep:
    def __init__(self, drafter: Drafter, planner: Planner, prompts: Sequence[list[int]], vocabulary_size: int) -> None:
        self._requests = {row: drafter.start(prompt) for row, prompt in enumerate(prompts)}
        self._rows = len(prompts)
        self._planner = planner
        self._vocabulary_size = vocabulary_size
        self._guesses: dict[int, Guess] = {}

    def draft(self, limit: int, context: int) -> list[list[int]]:
        """Return one draft for each row, all of one length. Rows that have ended get filler."""
        length = len(self._planner.plan([Bid(self, limit)], 1, limit, context)[0].tokens)
        return [
            self._guesses[row].tokens[:length] if row in self._guesses else [0] * length for row in range(self._rows)
        ]

    def extend(self, steps: Sequence[tuple[list[int], list[bool]]]) -> None:
        """Each step is every row's token, and whether the row goes on after it."""
        for tokens, unfinished in steps:
            for row, request in list(self._requests.items()):
                request.extend([tokens[row]])
                if not unfinished[row]:
                    self._requests.pop(row).finish()

    def _guess(self, cost: _core.CostCurve, limit: int, given: Sequence[int] = ()) -> Guess:
        """Join the rows' guesses: a position is kept only if it is in every row."""
        self._guesses = {row: request._guess(cost, limit) for row, request in self._requests.items()}
        guesses = list(self._guesses.values())
        joint = Guess([], [], [], [])
        for at in range(min(len(guess.tokens) for guess in guesses)):
            survival = math.prod(guess.survival[at] for guess in guesses)
            if not survival or any(guess.tokens[at] >= self._vocabulary_size for guess in guesses):
                break
            joint.tokens.append(0)
            joint.survival.append(survival)
            joint.savings.append(survival * max(guess.savings[at] / guess.survival[at] for guess in guesses))
        return joint
