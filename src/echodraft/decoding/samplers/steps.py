"""The steps of a sampler. Each is a function from candidates to candidates, and gives llama.cpp's probabilities."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from echodraft.config.sampling import SamplingParams
from echodraft.decoding.samplers.candidates import Candidates, History
from echodraft.decoding.samplers.repeats import repeat_lengths

GREEDY_BELOW = 1e-5
_LARGEST_LOG = 69  # of a penalty, so that logits stay finite
_FIRST_SORTED = 64

Function = Callable[[Candidates, SamplingParams, History], Candidates]
Effect = Literal["changes logits", "cuts the tail", "may cut the best"]


class SamplerStep(NamedTuple):
    apply: Function
    is_on: Callable[[SamplingParams], object]
    effect: Effect


STEPS: dict[str, SamplerStep] = {}


def _step(effect: Effect, is_on: Callable[[SamplingParams], object]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        STEPS[function.__name__] = SamplerStep(function, is_on, effect)
        return function

    return register


def _repeat_penalty(params: SamplingParams) -> tuple[float, int]:
    if params.repetition_penalty is None:
        return params.repeat_penalty, params.repeat_last_n
    return params.repetition_penalty, -1


@_step("changes logits", lambda p: _repeat_penalty(p)[0] != 1 or p.frequency_penalty or p.presence_penalty)
def penalties(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    """Unlike llama.cpp's, the frequency and presence penalties count the whole output and no prompt, as OpenAI's do."""
    penalty, window = _repeat_penalty(params)
    logits = candidates.dense()
    if penalty != 1:
        seen = history.last(window)
        logits[seen] = logits[seen] * np.where(logits[seen] > 0, 1 / penalty, penalty)
    tokens, counts = np.unique(history.last(history.produced), return_counts=True)
    lowered = logits[tokens] - (params.frequency_penalty * counts + params.presence_penalty)
    return candidates.with_logits(tokens, lowered, logits)


@_step("changes logits", lambda p: p.dry_multiplier and p.dry_base >= 1 and p.dry_penalty_last_n)
def dry(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    """Lower each token that would extend a repeat, by more the longer the repeat is."""
    recent = history.last(params.dry_penalty_last_n)
    lengths = repeat_lengths(recent, params.dry_allowed_length, history.breakers)
    if not lengths:
        return candidates
    tokens = np.array(list(lengths))
    logits = candidates.dense()
    excess = np.array(list(lengths.values())) - params.dry_allowed_length
    penalty = params.dry_multiplier * np.exp(np.minimum(excess * math.log(params.dry_base), _LARGEST_LOG))
    return candidates.with_logits(tokens, logits[tokens] - penalty, logits)


@_step("cuts the tail", lambda p: p.top_n_sigma > 0)
def top_n_sigma(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    logits = candidates.logits
    floor = logits.max() - params.top_n_sigma * logits[logits > np.finfo(np.float32).min].std(dtype=np.float64)
    return candidates.only(np.flatnonzero(logits >= floor))


@_step("cuts the tail", lambda p: p.top_k > 0)
def top_k(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    return candidates.best(params.top_k)


@_step("may cut the best", lambda p: p.typical_p < 1)
def typ_p(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    """Keep the tokens whose surprise is nearest to the entropy."""
    probabilities = candidates.probabilities()
    surprise = -np.log(probabilities.clip(np.finfo(np.float32).tiny))
    order = np.argsort(np.abs(surprise - (probabilities * surprise).sum()), kind="stable")
    count = np.searchsorted(np.cumsum(probabilities[order], dtype=np.float64), params.typical_p, side="right") + 1
    return candidates.only(order[: max(int(count), params.min_keep)])


@_step("cuts the tail", lambda p: p.top_p < 1)
def top_p(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    """A few tokens nearly always reach the share, so more are sorted only when they do not."""
    highest = candidates.logits.max()
    count = max(_FIRST_SORTED, params.min_keep)
    wanted = params.top_p * np.exp(candidates.logits - highest).sum()
    while True:
        best = candidates.best(count)
        reached = int(np.searchsorted(np.cumsum(np.exp(best.logits - highest), dtype=np.float64), wanted))
        if reached < count:
            return best.only(np.arange(min(max(reached + 1, params.min_keep), len(best.logits))))
        count *= 8


@_step("cuts the tail", lambda p: p.min_p > 0)
def min_p(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    places = np.flatnonzero(candidates.logits >= candidates.logits.max() + math.log(params.min_p))
    return candidates.only(places) if len(places) >= params.min_keep else candidates.best(params.min_keep)


@_step("may cut the best", lambda p: p.xtc_probability > 0 and p.xtc_threshold <= 0.5)
def xtc(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    """Now and then, remove every likely token but the least likely of them."""
    if history.noise.uniform(history.produced) > params.xtc_probability:
        return candidates
    probabilities = candidates.probabilities()
    removed = (probabilities >= params.xtc_threshold) & (probabilities > 0)
    if removed.any():
        removed[np.where(removed, probabilities, np.inf).argmin()] = False
    return candidates if (~removed).sum() < params.min_keep else candidates.only(np.flatnonzero(~removed))


@_step("changes logits", lambda p: p.temperature != 1 or p.dynatemp_range)
def temperature(candidates: Candidates, params: SamplingParams, history: History) -> Candidates:
    """A dynamic temperature rises with the entropy, relative to the most that so many candidates could have."""
    value = params.temperature
    if params.dynatemp_range and len(candidates.logits) > 1:
        probabilities = candidates.probabilities()
        entropy = -float((probabilities * np.log(probabilities.clip(np.finfo(np.float32).tiny))).sum())
        lowest = max(value - params.dynatemp_range, 0)
        share = max(entropy, 0) / math.log(len(probabilities))
        value = lowest + (value + params.dynatemp_range - lowest) * share**params.dynatemp_exponent
    if value < GREEDY_BELOW:
        return candidates.only(candidates.logits.argmax(0, keepdims=True))
    with np.errstate(over="ignore"):  # some models mask tokens with the lowest finite number
        return candidates._replace(logits=candidates.logits / np.float32(value))
