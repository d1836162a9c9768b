"""Find the best settings of llama-cpp-python's lookup: replay a grid of them under a model's measured cost curve."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from benchmarks.drafting.peer_rules import EarliestMatch, Start
from benchmarks.harness.contenders import Settings
from echodraft.engine.runtime import Runtime
from echodraft.tools.measure.replay import Score, Trace, encode_traces, replay_output
from echodraft.tools.measure.workloads import read_samples

COPYING = ("code_edit", "rewrite", "json_extract", "agent")
TRACES, RUN, TOKENS = 40, 5, 128  # as on the clock, a drafter meets only a few short answers
CONTEXT = 600
GRID = list(product((2, 3, 4, 6, 8, 12), (3, 7, 11, 15, 23)))  # with the certain token, these drafts fill whole tiles


def speedup(workloads: list[list[Trace]], cost: list[float], make: Callable[[], Start]) -> float:
    scores = [Score() for _ in workloads]
    for traces, score in zip(workloads, scores, strict=True):
        for index, trace in enumerate(traces):
            if index % RUN == 0:
                start = make()
            replay_output(start(trace.prompt), trace.output[:TOKENS], len(cost) - 1, score)
    return geometric_mean(score.speedup(cost) for score in scores)


def best_settings(data: Path, runtime: Runtime) -> Settings:
    cost = runtime.decoder.planner.costs.curve(1, 64, CONTEXT)
    samples = (read_samples([data / "traces" / f"{name}.jsonl"])[:TRACES] for name in COPYING)
    workloads = [encode_traces(each, runtime.tokenizer) for each in samples]
    return max(GRID, key=lambda each: speedup(workloads, cost, lambda: partial(EarliestMatch, 1, *each)))
