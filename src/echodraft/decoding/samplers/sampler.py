"""One request's sampler.

A drafted token is accepted only if it is the very token chosen here, and each output token uses the same random
numbers however the passes fall. So drafting changes neither the distribution nor, for one seed, the tokens.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import Logits
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.samplers.candidates import Breakers, Candidates, History
from echodraft.decoding.samplers.feedback import feedback_for
from echodraft.decoding.samplers.noise import GumbelNoise
from echodraft.decoding.samplers.steps import GREEDY_BELOW, STEPS, SamplerStep
from echodraft.drafting.rules import KnownNoise
from echodraft.util.errors import EchodraftError

Mask = NDArray[np.bool_]


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Draw(NamedTuple):
    token: int
    candidates: Candidates  # that it was drawn from


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        biases: Mapping[int, float] = {},
        breakers: Breakers | None = None,
    ) -> None:
        """`biases` is `params.logit_bias` by token, with minus infinity for tokens that must never be chosen."""
        if params.mirostat:
            params = params.replace(samplers=["temperature"], dynatemp_range=0)
        self._params = params
        self._history = History(prompt, GumbelNoise(params.seed), breakers or {})
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._greedy = params.temperature < GREEDY_BELOW and not params.dynatemp_range
        self._steps = [STEPS[name] for name in params.samplers if name in STEPS and STEPS[name].is_on(params)]
        self._feedback = None if self._greedy else feedback_for(params)
        if self._greedy:  # a temperature of 0 ends the chain, and is greedy even if the chain leaves it out
            ended = [*self._steps, STEPS["temperature"]]
            self._steps = ended[: ended.index(STEPS["temperature"])]
            while self._steps and self._steps[-1].effect == "cuts the tail":
                self._steps.pop()

    def known_noise(self) -> KnownNoise | None:
        temperature = self._params.temperature
        if temperature < GREEDY_BELOW:
            return None
        return KnownNoise(self._history.noise.key, temperature, self._history.produced)

    def choose(self, logits: Logits, allowed: Mask | None = None) -> Draw:
        history = self._history
        remaining = self._run(self._steps, logits, allowed)
        if self._feedback:
            remaining = self._feedback.shape(remaining)
        if self._greedy:
            place = int(remaining.logits.argmax())
        else:
            place = history.noise.winner(history.produced, remaining.logits, remaining.tokens)
        _check_finite(remaining.logits[place])
        if self._feedback:
            self._feedback.observe(place)
        token = int(place if remaining.tokens is None else remaining.tokens[place])
        history.append(token)
        return Draw(token, remaining.only(np.array([place])) if self._greedy else remaining)

    def scores(self, logits: Logits, allowed: Mask | None = None) -> Logits:
        """Return how every token stands in the next choice, noise included and nothing cut, in units of logits."""
        scores = self._run([step for step in self._steps if step.effect == "changes logits"], logits, allowed).dense()
        if not self._greedy:
            scores += self._history.noise.at(self._history.produced, np.arange(len(scores)))
            scores *= self._params.temperature or 1
        return scores

    def _run(self, steps: Sequence[SamplerStep], logits: Logits, allowed: Mask | None) -> Candidates:
        if len(self._biased):
            logits = logits.copy()
            logits[self._biased] += self._biases
        candidates = Candidates(logits, len(logits))
        if allowed is not None:
            candidates = candidates._replace(logits=np.where(allowed, logits, np.float32(-np.inf)))
        if steps or not self._greedy:
            _check_finite(candidates.logits.max())
        for step in steps:
            candidates = step.apply(candidates, self._params, self._history)
        return candidates


def _check_finite(best_logit: float) -> None:
    if not np.isfinite(best_logit):
        raise EchodraftError("The model gave no usable logits for the next token; its file may be damaged.")


def logprobs_of(logits: Logits, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    count = min(count, len(shifted))
    top = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    pairs = [(each, float(shifted[each])) for each in top]
    return Logprobs(float(shifted[token]), sorted(pairs, key=lambda pair: -pair[1]))
