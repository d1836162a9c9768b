"""The noise of Gumbel-max sampling, in which the token with the highest logit plus noise is chosen.

Unlike with a cumulative sum, rounding changes the choice only at a near tie. Gumbel noise is minus the logarithm of
an exponential variate, so a token's noise is drawn as its "arrival time", and early arrivals win.

Of 256 exponential variates, the earliest is exponential with 256 times the rate, and is equally likely to be any of
them; each of the others comes a fresh exponential variate later. So one variate bounds the noise of a whole block of
tokens, and the others are worked out only for the few tokens that could win.
"""

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import Logits

Tokens = NDArray[np.intp]
BLOCK = 256  # tokens
_BLOCK_SALT = 1 << 31  # added to a block's first token, so that the block and the token hash differently
_UNIFORM_SALT = _BLOCK_SALT + 1


class GumbelNoise:
    """All of it comes from hashes of a key, the output's position and the token. csrc/drafter/noise.h has the same."""

    def __init__(self, seed: int | None) -> None:
        self.key = int(np.random.default_rng(None if seed is None else seed % 2**64).bit_generator.random_raw())

    def at(self, position: int, tokens: Tokens) -> NDArray[np.float64]:
        own, of_blocks = self._hashes(position, np.stack([tokens, tokens // BLOCK * BLOCK + _BLOCK_SALT]))
        is_first = (of_blocks % BLOCK).astype(np.intp) == tokens % BLOCK
        delays = np.where(is_first, 0.0, _exponential(own))
        noise: NDArray[np.float64] = -np.log(_exponential(of_blocks) / BLOCK + delays)
        return noise

    def uniform(self, position: int) -> float:
        return float(self._hashes(position, np.array([_UNIFORM_SALT]))[0]) / 2**64

    def winner(self, position: int, logits: Logits, tokens: Tokens | None = None) -> int:
        """Return the place of the highest logit plus noise. Without `tokens`, the logits are the vocabulary's."""
        places = self._contenders(position, logits) if tokens is None else np.arange(len(logits))
        if len(places) <= 1:
            return int(places[0] if len(places) else logits.argmax())
        noise = self.at(position, places if tokens is None else tokens)
        return int(places[(logits[places] + noise).argmax()])

    def _contenders(self, position: int, logits: Logits) -> Tokens:
        starts = np.arange(0, len(logits), BLOCK)
        best = logits.argmax(0, keepdims=True)
        to_beat = (logits[best] + self.at(position, best))[0]
        earliest = _exponential(self._hashes(position, starts + _BLOCK_SALT)) / BLOCK
        # The margin is for rounding: a token that is let in needlessly changes nothing.
        needed = to_beat + np.log(earliest) - 1e-5 * (1 + abs(to_beat))
        blocks = np.flatnonzero(np.maximum.reduceat(logits, starts) >= needed)
        tokens = np.minimum(starts[blocks, None] + np.arange(BLOCK), len(logits) - 1)
        contenders: Tokens = tokens[logits[tokens] >= needed[blocks, None]]
        return contenders

    def _hashes(self, position: int, numbers: Tokens) -> NDArray[np.uint64]:
        """SplitMix64, of a counter that holds the position and the number."""
        counters = numbers.astype(np.uint64) + np.uint64(position << 32)
        bits: NDArray[np.uint64] = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self.key)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return bits ^ (bits >> np.uint64(31))


def _exponential(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    variates: NDArray[np.float64] = -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
    return variates
