"""Samplers that steer by their own earlier choices. Each comes after all steps, and gives llama.cpp's probabilities.

They see only the tokens that are kept, in order, so drafting does not disturb their state.
"""

import math
from typing import Protocol

import numpy as np

from echodraft.config.sampling import ADAPTIVE_P, SamplingParams
from echodraft.decoding.samplers.candidates import Candidates

_FITTED_TOKENS = 100  # to which Mirostat 1 fits Zipf's law
# adaptive-p's curve: the distance in probability at which it turns from square to linear, and its slope there
_WIDTH, _SHARPNESS = 0.3, 10.0


class Feedback(Protocol):
    def shape(self, candidates: Candidates) -> Candidates: ...

    def observe(self, place: int) -> None:
        """Learn which of the candidates that `shape` returned was chosen."""


def feedback_for(params: SamplingParams) -> Feedback | None:
    if params.mirostat:
        return Mirostat(params.mirostat, params.mirostat_tau, params.mirostat_eta)
    if ADAPTIVE_P in params.samplers and params.adaptive_target >= 0:
        return AdaptiveP(params.adaptive_target, params.adaptive_decay)
    return None


class Mirostat:
    """Cuts the tail at a limit of surprise, which it moves so that the mean surprise comes to the target."""

    def __init__(self, version: int, target: float, rate: float) -> None:
        self._version = version
        self._target = target
        self._rate = rate
        self._limit = 2 * target  # in bits
        self._probabilities = np.ones(1, np.float32)

    def shape(self, candidates: Candidates) -> Candidates:
        count = self._count_by_zipf(candidates) if self._version == 1 else self._count_by_surprise(candidates)
        kept = candidates.best(max(count, 1))
        self._probabilities = kept.probabilities()
        return kept

    def observe(self, place: int) -> None:
        surprise = -math.log2(max(float(self._probabilities[place]), np.finfo(np.float64).tiny))
        self._limit -= self._rate * (surprise - self._target)

    def _count_by_surprise(self, candidates: Candidates) -> int:
        with np.errstate(divide="ignore"):
            return int((-np.log2(candidates.probabilities()) <= self._limit).sum())

    def _count_by_zipf(self, candidates: Candidates) -> int:
        """Fit the exponent of Zipf's law, and return the top-k whose expected surprise under it is the limit."""
        drops = -np.diff(candidates.best(_FITTED_TOKENS).logits.astype(np.float64))
        rank_steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
        with np.errstate(all="ignore"):
            exponent = (rank_steps @ drops) / (rank_steps @ rank_steps)
            excess = exponent - 1
            count = (excess * np.exp2(self._limit) / (1 - np.float64(candidates.size) ** -excess)) ** (1 / exponent)
        return 1 if np.isnan(count) else int(min(count, candidates.size))


class AdaptiveP:
    """Prefers tokens whose probability is near a target, which it shifts to make up for its recent choices."""

    def __init__(self, target: float, decay: float) -> None:
        self._target = target
        self._decay = decay
        self._recent = target  # a moving mean of the chosen tokens' probabilities
        self._probabilities = np.ones(1, np.float32)

    def shape(self, candidates: Candidates) -> Candidates:
        self._probabilities = candidates.probabilities()
        aim = min(max(2 * self._target - self._recent, 0), 1)
        distance = np.abs(self._probabilities - aim) / _WIDTH
        logits = np.where(np.isneginf(candidates.logits), -np.inf, -_SHARPNESS * distance**2 / (1 + distance))
        return candidates._replace(logits=logits.astype(np.float32))

    def observe(self, place: int) -> None:
        self._recent += (1 - self._decay) * (float(self._probabilities[place]) - self._recent)
