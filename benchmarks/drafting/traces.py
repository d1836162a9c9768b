"""Replay recorded traces: echodraft against each peer's best setting, its ablations, and its calibration."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.drafting.peer_rules import Start, settings
from benchmarks.harness.tables import print_table
from echodraft import _core
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.config.engine import MODEL
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.rules import SOURCES
from echodraft.models.tokenizer import Tokenizer
from echodraft.tools.inputs.prompt_files import read_samples
from echodraft.tools.measure.replay import SLOPES, Score, Trace, cost_curve, encode_traces, replay_output, replay_traces

WORKLOADS = ("code_edit", "agent", "tool_calls", "json_extract", "rewrite", "sql", "rag", "chat")
ABLATIONS = ("history", "cursor", "the general corpus", "a tokenizer", "respellings")
CURVES = {name: cost_curve(name, 64) for name in SLOPES}


@cache
def tokenizer() -> Tokenizer:
    return open_tokenizer(MODEL)


def ours(traces: Sequence[Trace], curve: str, without: str = "") -> Score:
    lookup = Lookup(
        tokenizer=None if without == "a tokenizer" else tokenizer(), general=without != "the general corpus"
    )
    if without == "respellings":
        traces = [replace(trace, references=()) for trace in traces]
    elif without in SOURCES:
        lookup = lookup.fork(without=[without])
    return replay_traces(lookup, _core.CostCurve(CURVES[curve]), traces)


def theirs(traces: Sequence[Trace], start: Start) -> Score:
    score = Score()
    for trace in traces:
        replay_output(start(trace.prompt), trace.output, 64, score)
    return score


def calibration_error(traces: Sequence[Trace]) -> float:
    """The expected calibration error, over ten bins, of the chance given to each guessed token that was reached."""
    lookup, curve = Lookup(tokenizer=tokenizer()), _core.CostCurve(CURVES["flat"])
    chances, hits = [], []
    for trace in traces:
        request = lookup.start(trace.prompt, references=trace.references)
        request.extend(trace.output[:1])
        at = 1
        while at < len(trace.output):
            guess, before, produced = request.propose(curve, 64), 1.0, 1
            for token, survival, actual in zip(guess.tokens, guess.survival, trace.output[at:], strict=False):
                chances.append(survival / before)
                hits.append(token == actual)
                if token != actual:
                    break
                before, produced = survival, produced + 1
            request.extend(trace.output[at : at + produced])
            at += produced
        request.finish()
    bins = np.minimum(np.array(chances) * 10, 9).astype(int)
    return float(np.abs(np.bincount(bins, np.subtract(hits, chances))).sum() / len(hits))


def row(name: str, values: Sequence[float]) -> list[str]:
    return [name, *(f"{value:.2f}" for value in values), f"{geometric_mean(values):.3f}"]


def compare(workloads: Sequence[list[Trace]], own: dict[str, list[float]]) -> None:
    tried = [(peer, [theirs(traces, make()) for traces in workloads]) for peer, _, make in settings()]
    for curve, cost in CURVES.items():
        best: dict[str, list[float]] = {}
        for peer, scores in tried:
            best[peer] = np.maximum(best.get(peer, 0), [score.speedup(cost) for score in scores]).tolist()
        lead = np.divide(own[curve], np.max(list(best.values()), axis=0)).tolist()
        rows = [row("echodraft", own[curve]), *(row(*item) for item in best.items()), row("Lead over the best", lead)]
        print_table(f"Speed-up under the {curve} curve", ["", *WORKLOADS, "geometric mean"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl")
    parser.add_argument("--ablations", action="store_true", help="in place of the peers")
    args = parser.parse_args()
    workloads = [
        encode_traces(read_samples([args.data / "traces" / f"{name}.jsonl"]), tokenizer()) for name in WORKLOADS
    ]
    speedups = {
        without: {curve: [ours(t, curve, without).speedup(CURVES[curve]) for t in workloads] for curve in CURVES}
        for without in ("", *ABLATIONS * args.ablations)
    }
    if not args.ablations:
        compare(workloads, speedups[""])
        return
    rows = [row(f"{f'Without {w}' if w else 'All'}, {curve}", speedups[w][curve]) for curve in CURVES for w in speedups]
    print_table("Ablations", ["", *WORKLOADS, "geometric mean"], rows)
    print_table("Calibration error", WORKLOADS, [[f"{calibration_error(traces):.3f}" for traces in workloads]])


if __name__ == "__main__":
    main()
