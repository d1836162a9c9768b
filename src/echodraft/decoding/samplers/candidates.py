"""What the steps of a sampler work on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import Logits
from echodraft.decoding.samplers.noise import BLOCK, GumbelNoise, Tokens

Breakers = Mapping[int, Sequence[Sequence[int]]]  # for each token that begins one of DRY's breakers, how it may go on


class Candidates(NamedTuple):
    """The tokens that can still be chosen. Once a step has cut most of them, the later steps cost next to nothing."""

    logits: Logits
    size: int  # of the vocabulary
    tokens: Tokens | None = None  # None for all, in their order

    def only(self, places: Tokens) -> "Candidates":
        return Candidates(self.logits[places], self.size, places if self.tokens is None else self.tokens[places])

    def best(self, count: int) -> "Candidates":
        """Keep the `count` best, the best first. Of equal ones, the earlier goes first."""
        floor = np.finfo(np.float32).min
        if count * BLOCK < len(self.logits):  # each block's best is a token, so these bound the last of the best
            highest = np.maximum.reduceat(self.logits, np.arange(0, len(self.logits), BLOCK))
            floor = max(floor, np.partition(highest, -count)[-count])
        elif count < len(self.logits):
            floor = max(floor, np.partition(self.logits, -count)[-count])
        places = np.flatnonzero(self.logits >= floor)
        return self.only(places[np.argsort(-self.logits[places], kind="stable")[:count]])

    def probabilities(self) -> Logits:
        weights: Logits = np.exp(self.logits - self.logits.max())
        weights /= weights.sum()
        return weights

    def dense(self) -> Logits:
        """Return a new array with a logit for every token."""
        if self.tokens is None:
            return self.logits.copy()
        logits = np.full(self.size, -np.inf, np.float32)
        logits[self.tokens] = self.logits
        return logits

    def with_logits(self, tokens: Tokens, logits: NDArray[np.floating], dense: Logits) -> "Candidates":
        """Give some tokens new logits. `dense` is from `dense()`, and is used up."""
        dense[tokens] = logits
        return self._replace(logits=dense if self.tokens is None else dense[self.tokens])


class History:
    """The prompt and the output so far, and what else a step may know of its request."""

    def __init__(self, prompt: Sequence[int], noise: GumbelNoise, breakers: Breakers) -> None:
        self.noise = noise
        self.breakers = breakers
        self.produced = 0
        self._tokens = np.array([*prompt, 0], np.intp)  # never empty, so that doubling it makes room
        self._prompt_length = len(prompt)

    def append(self, token: int) -> None:
        length = self._prompt_length + self.produced
        if length == len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * length)
        self._tokens[length] = token
        self.produced += 1

    def last(self, count: int) -> Tokens:
        """Return the last `count` tokens, or all of them for -1."""
        length = self._prompt_length + self.produced
        start = max(length - count, 0) if count >= 0 else 0
        return self._tokens[start:length]
