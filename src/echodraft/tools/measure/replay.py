"""Scoring a drafter on recorded text, without running the model."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from echodraft._core import CostCurve
from echodraft.chat.respellings import respellings
from echodraft.chat.templates.chat_template import CHATML, ChatTemplate
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.ngram_files.cache import StoredOutput
from echodraft.drafting.ngram_files.counts import Tokens
from echodraft.engine.drafter import Request
from echodraft.models.tokenizer import Tokenizer
from echodraft.tools.inputs.samples import Sample
from echodraft.util.errors import EchodraftError

SLOPES = {"steep": 0.4, "flat": 0.02}


@dataclass(frozen=True)
class Trace:
    prompt: list[int]
    output: list[int]
    prediction: list[int] | None = None
    references: Sequence[Sequence[int]] = ()


@dataclass
class Score:
    predicted: int = 0
    free: int = 0  # first tokens, which come with the prompt's pass
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0
    passes: Counter[int] = field(default_factory=Counter)  # by the number of tokens drafted

    def speedup(self, cost: Sequence[float]) -> float:
        spent = sum(cost[length] * count for length, count in self.passes.items())
        return (self.predicted - self.free) * cost[0] / spent if spent else 1.0

    def report(self, cost: Sequence[float]) -> dict[str, Any]:
        passes = self.passes.total()
        return {
            "n_predict": self.predicted,
            "n_drafted": self.drafted,
            "n_accept": self.accepted,
            "passes": passes,
            "tokens_per_pass": (self.predicted - self.free) / passes if passes else 1.0,
            "speedup": self.speedup(cost),
            "draft_us_per_token": 1e6 * self.seconds / self.drafted if self.drafted else 0.0,
            "draft_us_per_pass": 1e6 * self.seconds / passes if passes else 0.0,
        }


class Drafting(Protocol):
    def draft(self, limit: int) -> list[int]: ...
    def extend(self, tokens: list[int]) -> None: ...
    def finish(self) -> None: ...


def cost_curve(description: str, longest: int) -> list[float]:
    """Read "steep", "flat", the cost of each drafted token, or a list of pass times."""
    try:
        numbers = [SLOPES[description]] if description in SLOPES else [float(n) for n in description.split(",")]
    except ValueError:
        raise EchodraftError(f"--cost must be steep, flat, a slope or a list of times, not {description!r}.") from None
    if len(numbers) > 1:
        return numbers[: longest + 1]
    slope = numbers[0]
    return [1 + slope * drafted for drafted in range(longest + 1)]


def replay_text(lookup: Lookup, curve: CostCurve, tokens: Tokens, n_ctx: int) -> Score:
    """Replay whole chunks of `n_ctx` tokens and drop the last, as llama-lookup-stats does."""
    if len(tokens) <= n_ctx:
        raise EchodraftError(
            f"The text has {len(tokens):,} tokens, and replay needs more than one chunk of {n_ctx:,}. "
            "Give a longer text or a smaller -c."
        )
    score = Score()
    for start in range(0, len(tokens) - n_ctx, n_ctx):
        result = lookup.rule.replay(curve, StoredOutput(np.ascontiguousarray(tokens[start : start + n_ctx]), 0))
        score.predicted += n_ctx
        score.free += 1
        score.drafted += result.drafted
        score.accepted += result.accepted
        score.seconds += result.seconds
        score.passes.update(dict(enumerate(result.passes)))
    return score


def replay_traces(lookup: Lookup, curve: CostCurve, traces: Iterable[Trace]) -> Score:
    score = Score()
    for trace in traces:
        request = Request(lookup.start(trace.prompt, trace.prediction, trace.references), lambda: curve)
        replay_output(request, trace.output, curve.longest, score)
    return score


def replay_output(request: Drafting, output: list[int], limit: int, score: Score) -> None:
    """Add one output to `score`. The drafter is never told how much of it is left."""
    request.extend(output[:1])
    at = 1
    while at < len(output):
        started = time.perf_counter()
        draft = request.draft(limit)
        score.seconds += time.perf_counter() - started
        accepted = 0
        for guess, token in zip(draft, output[at : at + len(draft)], strict=False):
            if guess != token:
                break
            accepted += 1
        produced = output[at : at + accepted + 1]
        started = time.perf_counter()
        request.extend(produced)
        score.seconds += time.perf_counter() - started
        at += len(produced)
        score.drafted += len(draft)
        score.accepted += accepted
        score.passes[len(draft)] += 1
    request.finish()
    score.predicted += len(output)
    score.free += 1


def encode_traces(samples: Iterable[Sample], tokenizer: Tokenizer) -> list[Trace]:
    """Put prompts in ChatML, whatever the model's template, and end each output with the end token."""
    template = ChatTemplate(tokenizer, CHATML)
    end = tokenizer.encode(tokenizer.eos_text, control=True)[-1:]
    traces = []
    for sample in samples:
        if sample.output is None:
            raise EchodraftError(f'{sample.place}: a trace needs an "output".')
        if isinstance(sample.prompt, str):
            prompt = tokenizer.encode(sample.prompt, control=True, start=True)
        else:
            prompt = template.encode(sample.prompt)
        prediction = tokenizer.encode(sample.prediction) if sample.prediction else None
        references = [tokenizer.encode(text) for text in respellings(sample.texts, writes_json=False)]
        output = tokenizer.encode(sample.output) + end
        if output:
            traces.append(Trace(prompt, output, prediction, references))
    return traces
