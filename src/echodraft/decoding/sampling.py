"""Choosing a token from a row of logits.

A drafted token is accepted only if it is the very token chosen here, and each output token uses the same random
numbers however the passes fall. So drafting changes neither the distribution nor, for one seed, the tokens.
"""

from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.decoding.backend import Logits
from echodraft.decoding.noise import DenseNoise, Noise
from echodraft.drafting.rules import KnownNoise
from echodraft.errors import EchodraftError, check_integer, check_number

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    seed: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt and the output
    frequency_penalty: float = 0.0  # this and the next on the output alone
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_window: int = -1  # how many of the last tokens repetition_penalty looks at; -1 for all

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_integer("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_integer("repeat_last_n", self.repetition_window, -1)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100)


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Sampler:
    def __init__(
        self, options: Sampling, prompt: Sequence[int], noise: type[Noise] = DenseNoise, banned: Collection[int] = ()
    ) -> None:
        self._banned = list(banned)
        self._options = options
        seed = None if options.seed is None else int(options.seed) % 2**64
        self._noise = None if options.temperature < _GREEDY_BELOW else noise(np.random.default_rng(seed))
        window = options.repetition_window if options.repetition_penalty != 1 else 0
        self._seen: set[int] | deque[int] = set(prompt) if window < 0 else deque(prompt, window)
        self._produced: Counter[int] = Counter()

    def known_noise(self) -> KnownNoise | None:
        key = self._noise.key if self._noise else None
        return None if key is None else KnownNoise(key, self._options.temperature, self._produced.total())

    def choose(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        scores = self._adjust(logits)
        if allowed is not None:
            scores = np.where(allowed, scores, np.float32(-np.inf))
        self._scores, temperature = scores, np.float32(self._options.temperature)
        if not self._noise:
            token = int(scores.argmax())
        else:
            self._noise.draw(len(scores))
            token = self._noise.winner(scores, temperature, self._lowest_kept(scores, temperature))
        if not scores[token] > -np.inf:
            raise EchodraftError("The model gave no usable logits for the next token; its file may be damaged.")
        self._produced[token] += 1
        (self._seen.add if isinstance(self._seen, set) else self._seen.append)(token)
        return token

    def last_scores(self) -> Logits:
        """Return the scores behind the last choice, noise included, in units of logits."""
        return self._noise.added(self._scores, np.float32(self._options.temperature)) if self._noise else self._scores

    def last_logits(self, choice: int) -> Logits:
        """Return those of the distribution that the last choice was drawn from."""
        scores, temperature = self._scores, np.float32(self._options.temperature)
        if not self._noise:
            return np.where(np.arange(len(scores)) == choice, np.float32(0), np.float32(-np.inf))
        return np.where(scores >= self._lowest_kept(scores, temperature), scores / temperature, np.float32(-np.inf))

    def _adjust(self, logits: Logits) -> Logits:
        options = self._options
        counts_matter = options.frequency_penalty or options.presence_penalty
        if not (counts_matter or self._banned or options.logit_bias or options.repetition_penalty != 1):
            return logits
        scores = logits.copy()
        scores[self._banned] = -np.inf
        scores[list(options.logit_bias)] += np.array(list(options.logit_bias.values()), np.float32)
        if options.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            scores[seen] *= np.where(scores[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
        if counts_matter:
            counts = np.array(list(self._produced.values()), np.float32)
            scores[list(self._produced)] -= options.frequency_penalty * counts + options.presence_penalty
        return scores

    def _lowest_kept(self, scores: Logits, temperature: np.float32) -> float:
        """Apply top-k, top-p and min-p, in that order, to the tempered distribution."""
        options, floor = self._options, -np.inf
        if 0 < options.top_k < len(scores):
            scores = np.partition(scores, -options.top_k)[-options.top_k :]
            floor = float(scores[0])
        if options.top_p < 1:
            weights = np.exp((scores - scores.max()) / temperature)
            total = weights.sum(dtype=np.float64)
            # The tokens under this weight cannot add up to the share that is cut, so they need no sorting.
            heavy = weights >= (1 - options.top_p) * total / len(scores) * 0.999
            reached = np.searchsorted(np.cumsum(np.sort(weights[heavy])[::-1], dtype=np.float64), options.top_p * total)
            ranked = np.sort(scores[heavy])[::-1]
            floor = float(ranked[min(reached, len(ranked) - 1)]) if len(ranked) else floor
        if options.min_p > 0:
            floor = max(floor, float(scores.max() + temperature * np.log(options.min_p)))
        return floor


def logprobs_of(logits: Logits, token: int, alternatives: int) -> Logprobs:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    count = min(alternatives, len(shifted))
    top = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    return Logprobs(float(shifted[token]), sorted(((t, float(shifted[t])) for t in top), key=lambda pair: -pair[1]))
