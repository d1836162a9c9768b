"""Checking that drafting leaves the output alone, and telling rounding from a fault when it does not."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import Batch, BatchEntry, Logits
from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.events import Finish
from echodraft.chat.request import ChatRequest
from echodraft.engine.handle import Delivery
from echodraft.engine.runtime import Runtime
from echodraft.tools.inputs.samples import Sample
from echodraft.util.machine import dismiss_workers

_WATCHED = 8  # of the plain run's best tokens at each position
_HEADROOM = 3.0  # how far past the rounding that was measured a drift may go
_LEAST_ROUNDING = 1e-3
_REGROUPED_ROWS = (4, 8, 3, 16)


@dataclass
class PlainRun:
    """A plain run: each choice, end token included, and the best scores there."""

    tokens: list[int] = field(default_factory=list)
    leaders: list[tuple[NDArray[np.intp], Logits]] = field(default_factory=list)

    def watch(self, token: int, scores: Logits) -> None:
        best = np.argpartition(scores, -min(_WATCHED, len(scores)))[-_WATCHED:]
        best = best[scores[best] > -np.inf]  # a grammar may allow fewer
        self.tokens.append(token)
        self.leaders.append((best, scores[best]))

    def drift(self, position: int, scores: Logits) -> float:
        best, theirs = self.leaders[position]
        return float(np.nan_to_num(np.abs(scores[best] - theirs).max(), nan=1e9, posinf=1e9))

    def margin(self, position: int, rival: int) -> float:
        """How far `rival` was behind; for one outside the best few, the least that it can have been."""
        best, scores = self.leaders[position]
        return float(scores.max() - (scores[best == rival][0] if rival in best else scores.min()))


class Verifier:
    def __init__(self, runtime: Runtime, base_request: ChatRequest, exact: bool) -> None:
        self._runtime = runtime
        self._base_request = base_request
        self._exact = exact
        self._rounding = 0.0  # the most that regrouping alone has moved a logit

    def check(self, sample: Sample) -> dict[str, Any]:
        """Run a prompt both ways. Logits are compared too, so a fault shows even where the text survives it."""
        plain = PlainRun()
        drafted: list[int] = []
        drifts = [0.0]

        def watch(token: int, scores: Logits) -> None:
            if len(drafted) < len(plain.tokens) and drafted == plain.tokens[: len(drafted)]:
                drifts.append(plain.drift(len(drafted), scores))
            drafted.append(token)

        self._run(sample, plain.watch, draft=False)
        accepted = self._run(sample, watch, draft=True)
        drift = max(drifts)
        if not self._exact and drift > self._allowance():
            self._rounding = max(self._rounding, self._measure_rounding(sample, plain))
        difference = describe_difference(self._runtime, plain.tokens, drafted)
        explained = drift <= self._allowance()
        if difference:
            difference["margin"] = plain.margin(difference["position"], difference["found"]["id"])
            # Each of the two tokens' logits may have drifted. Exact output allows no difference at all.
            within_rounding = difference["margin"] <= 2 * self._allowance()
            explained = explained and within_rounding and not self._exact
            difference["rounding_explains"] = explained
        return {
            "place": sample.place,
            "same": not difference,
            "sound": explained,
            "difference": difference,
            "logit_drift": drift,
            "drift_allowed": self._allowance(),
            "accepted": accepted,
            "tokens": drafted,
        }

    def _request(self, sample: Sample) -> ChatRequest:
        """A reference must give the same prompt on another day."""
        return replace(sample.request(self._base_request), presets=False)

    def _allowance(self) -> float:
        return 0.0 if self._exact else _HEADROOM * max(self._rounding, _LEAST_ROUNDING)

    def _run(self, sample: Sample, watch: Callable[[int, Logits], None], draft: bool) -> int:
        request = replace(self._request(sample), draft=draft, keeps_scores=True, cold=True)
        for events in self._runtime.submit(request, delivery=Delivery(stream=True)):
            ends = [event.outcome.end for event in events if isinstance(event, Finish) and event.outcome.end]
            for step in steps_of(events) + ends:
                assert step.scores is not None
                watch(step.token, step.scores)
        return outcome_of(events).stats.accepted

    def _measure_rounding(self, sample: Sample, plain: PlainRun) -> float:
        """Run the plain output in batches, with nothing ever rolled back: what moves then is rounding alone."""
        generation = self._runtime.prepare(self._request(sample)).generation
        sampler, constraint = generation.sampler, generation.constraint
        self._runtime.decoder.sequences.truncate(0, 0)
        drift = 0.0
        try:
            for position, row in enumerate(self._regrouped_logits(generation.tokens, plain.tokens[:-1])):
                allowed = constraint.allowed() if constraint else None
                drift = max(drift, plain.drift(position, sampler.scores(row, allowed)))
                sampler.choose(row, allowed)
                if constraint and position + 1 < len(plain.tokens):
                    constraint.accept(plain.tokens[position])
            return drift
        finally:
            self._runtime.decoder.backend.truncate(0, 0)
            dismiss_workers()

    def _regrouped_logits(self, prompt: list[int], output: list[int]) -> Iterator[Logits]:
        """Yield the row of logits after the prompt, and after each token of the output."""
        backend = self._runtime.decoder.backend
        for at in range(0, len(prompt), backend.max_rows):
            last = backend.forward(Batch([BatchEntry(0, prompt[at : at + backend.max_rows], 1)]))
        yield last.logits[0][0]
        sizes = cycle(_REGROUPED_ROWS)
        while output:
            size = min(next(sizes), len(output), backend.max_outputs)
            yield from backend.forward(Batch([BatchEntry(0, output[:size], size)])).logits[0]
            output = output[size:]


def describe_difference(runtime: Runtime, expected: Sequence[int], found: Sequence[int]) -> dict[str, Any] | None:
    """Describe the first place where two runs chose different tokens."""
    for position, (theirs, ours) in enumerate(zip(expected, found, strict=False)):
        if theirs != ours:
            return {"position": position, "expected": _shown(runtime, [theirs]), "found": _shown(runtime, [ours])}
    return None


def describe_change(runtime: Runtime, saved: Sequence[int], found: Sequence[int]) -> dict[str, Any] | None:
    """Compare with a reference. One of the two may also have stopped where the other went on."""
    difference = describe_difference(runtime, saved, found)
    if difference or len(saved) == len(found):
        return difference
    end = min(len(saved), len(found))
    return {"position": end, "expected": _shown(runtime, saved[end:]), "found": _shown(runtime, found[end:])}


def _shown(runtime: Runtime, rest: Sequence[int]) -> dict[str, Any]:
    """Describe the first token of the `rest` of an output."""
    if not rest:
        return {"id": None, "text": "(the end)"}
    token = rest[0]
    tokenizer = runtime.tokenizer
    if token >= tokenizer.size:
        return {"id": token, "text": "(not in the vocabulary)"}
    return {"id": token, "text": tokenizer.decode([token]) or tokenizer.names[token]}
