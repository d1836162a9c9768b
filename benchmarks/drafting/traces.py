"""Replay recorded traces: echodraft against each peer's best setting."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.drafting.peer_rules import LONGEST_DRAFT, Start, add_drafter_options, fresh_drafters
from benchmarks.harness.tables import print_table
from echodraft import _core
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.drafting.lookup import Lookup
from echodraft.tools.inputs.prompt_files import read_samples
from echodraft.tools.measure.replay import SLOPES, Score, Trace, cost_curve, encode_traces, replay_output, replay_traces

WORKLOADS = ("code_edit", "agent", "tool_calls", "json_extract", "rewrite", "sql", "rag", "chat")
CURVES = {name: cost_curve(name, LONGEST_DRAFT) for name in SLOPES}


def our_speedup(traces: Sequence[Trace], lookup: Lookup, cost: list[float]) -> float:
    """Each workload gets a fork, so that it learns nothing from the others."""
    return replay_traces(lookup.fork(), _core.CostCurve(cost), traces).speedup(cost)


def peer_score(traces: Sequence[Trace], start: Start) -> Score:
    """A peer's drafts do not depend on the cost curve, so one replay serves every curve."""
    score = Score()
    for trace in traces:
        replay_output(start(trace.prompt), trace.output, LONGEST_DRAFT, score)
    return score


def row(name: str, values: Sequence[float]) -> list[str]:
    return [name, *(f"{value:.2f}" for value in values), f"{geometric_mean(values):.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl")
    add_drafter_options(parser)
    args = parser.parse_args()
    tokenizer = open_tokenizer(args.model)
    workloads = [encode_traces(read_samples([args.data / "traces" / f"{name}.jsonl"]), tokenizer) for name in WORKLOADS]
    peer_scores = [
        (peer, [peer_score(traces, new_drafter()) for traces in workloads])
        for peer, new_drafter in fresh_drafters(suffix_decoding=not args.no_suffix_decoding)
    ]
    lookup = Lookup(tokenizer=tokenizer)
    for curve, cost in CURVES.items():
        ours = [our_speedup(traces, lookup, cost) for traces in workloads]
        best = {}  # by peer, the speed-up of its best setting for each workload
        for peer, scores in peer_scores:
            best[peer] = np.maximum(best.get(peer, 0), [score.speedup(cost) for score in scores]).tolist()
        lead = np.divide(ours, np.max(list(best.values()), axis=0)).tolist()
        speedups = {"echodraft": ours, **best, "Lead over the best": lead}
        rows = [row(name, values) for name, values in speedups.items()]
        print_table(f"Speed-up under the {curve} curve", ["", *WORKLOADS, "geometric mean"], rows)


if __name__ == "__main__":
    main()
