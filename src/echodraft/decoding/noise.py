"""The noise of Gumbel-max sampling, in which the token with the highest score plus noise is chosen.

Unlike a cumulative sum, that changes its mind over rounding only at a near tie. Gumbel noise is minus the logarithm of
an exponential variate, so a token's noise is drawn as its "arrival time", and early arrivals win.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft.decoding.backend import Logits

Tokens = NDArray[np.intp]
_BLOCK = 256  # tokens
_FOR_A_BLOCK = 1 << 31  # added to its first token, to hash apart from that
# A float32 variate is exactly 0 about once in 2**23. It stands for one of this size, and must not beat every score.
_EARLIEST = np.float32(2**-24)


class Noise(Protocol):
    key: int | None  # if a drafter can work out the noise of later tokens, from this; see csrc/drafter/noise.h

    def __init__(self, random: np.random.Generator) -> None: ...

    def draw(self, size: int) -> None:
        """Move on to the noise of the next output token."""

    def added(self, scores: Logits, temperature: np.float32) -> Logits:
        """Return every token's score with its noise."""

    def winner(self, scores: Logits, temperature: np.float32, floor: float) -> int:
        """Return the token that `added` puts highest, among those that score at least `floor`."""


class DenseNoise:
    """One variate for each token. Seeds have meant this since the first release, and do under stock kernels."""

    key: int | None = None

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random

    def draw(self, size: int) -> None:
        arrivals = self._random.standard_exponential(size, np.float32)
        arrivals[arrivals == 0] = _EARLIEST
        self._logs: Logits = np.log(arrivals, dtype=np.float32)

    def added(self, scores: Logits, temperature: np.float32) -> Logits:
        perturbed: Logits = scores - temperature * self._logs
        return perturbed

    def winner(self, scores: Logits, temperature: np.float32, floor: float) -> int:
        perturbed = self.added(scores, temperature)
        if floor > -np.inf:
            perturbed[scores < floor] = -np.inf
        return int(perturbed.argmax())


class LazyNoise:
    """The same distribution, worked out only for the few tokens that could win.

    Of 256 exponential variates, the earliest is exponential with 256 times the rate, and is equally likely to be any of
    them; each of the others comes a fresh exponential variate later. So only the earliest is drawn for each block of
    tokens, which bounds the block's noise. All of it comes from hashes of the key, the position and the token.
    """

    key: int | None

    def __init__(self, random: np.random.Generator) -> None:
        self.key = self._key = int(random.bit_generator.random_raw())
        self._position = -1

    def draw(self, size: int) -> None:
        self._position += 1
        self._starts = np.arange(0, size, _BLOCK)
        bits = self._hashes(self._starts + _FOR_A_BLOCK)
        self._earliest, self._first = _exponential(bits) / _BLOCK, self._starts + (bits % _BLOCK).astype(np.intp)

    def added(self, scores: Logits, temperature: np.float32) -> Logits:
        return self._added(np.arange(len(scores)), scores, temperature)

    def winner(self, scores: Logits, temperature: np.float32, floor: float) -> int:
        highest = np.maximum.reduceat(scores, self._starts)
        start = self._starts[highest.argmax()]
        best = np.array([start + scores[start : start + _BLOCK].argmax()])
        to_beat = self._added(best, scores, temperature)[0]
        # The margin is for rounding: a token that is let in needlessly changes nothing.
        needed = np.maximum(to_beat + temperature * np.log(self._earliest) - 1e-5 * (1 + abs(to_beat)), floor)
        blocks = np.flatnonzero(highest >= needed)
        tokens = np.minimum(self._starts[blocks, None] + np.arange(_BLOCK), len(scores) - 1)
        tokens = tokens[scores[tokens] >= needed[blocks, None]]
        return int(tokens[self._added(tokens, scores, temperature).argmax()] if len(tokens) > 1 else best[0])

    def _added(self, tokens: Tokens, scores: Logits, temperature: np.float32) -> Logits:
        delays = _exponential(self._hashes(tokens))
        blocks = tokens // _BLOCK
        arrivals = self._earliest[blocks] + delays * (tokens != self._first[blocks])
        perturbed: Logits = (scores[tokens] - temperature * np.log(arrivals)).astype(np.float32)
        return perturbed

    def _hashes(self, numbers: Tokens) -> NDArray[np.uint64]:
        """SplitMix64, of a counter that holds the position and the number."""
        counters = numbers.astype(np.uint64) + np.uint64(self._position << 32)
        bits: NDArray[np.uint64] = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self._key)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return bits ^ (bits >> np.uint64(31))


def _exponential(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    variates: NDArray[np.float64] = -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
    return variates
