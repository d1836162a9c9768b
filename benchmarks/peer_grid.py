"""Find the peers' best settings for the clock: replay a grid of them under a model's measured cost curve.

llama-server's defaults draft 48 tokens or more, which suits a GPU.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from clock_report import COPYING
from contenders import N_CTX, Settings
from peer_rules import EarliestMatch, NgramMod, NgramSimple, Start
from tables import print_table

from echodraft.backends.opening import Setup
from echodraft.measure.replay import Score, Trace, encode_traces, replay_output
from echodraft.measure.workloads import read_samples
from echodraft.runtime import Runtime

TRACES, RUN, TOKENS = 40, 5, 128  # as on the clock, a drafter meets only a few short answers
CONTEXT = 600
GRID = list(product((2, 3, 4, 6, 8, 12), (3, 7, 11, 15, 23)))  # with the certain token, these drafts fill whole tiles
RULES = {
    "ngram-simple": lambda match, draft: partial(NgramSimple, match, draft),
    "ngram-mod": lambda match, draft: partial(NgramMod, {}, match, 3, draft),
    "llama-cpp-python": lambda match, draft: partial(EarliestMatch, 1, match, draft),
}


def speedup(workloads: list[list[Trace]], cost: list[float], make: Callable[[], Start]) -> float:
    scores = [Score() for _ in workloads]
    for traces, score in zip(workloads, scores, strict=True):
        for index, trace in enumerate(traces):
            if index % RUN == 0:
                start = make()
            replay_output(start(trace.prompt), trace.output[:TOKENS], len(cost) - 1, score)
    return geometric_mean(score.speedup(cost) for score in scores)


def best_settings(data: Path, runtime: Runtime) -> Settings:
    """Return each peer's best match and draft lengths, and print them."""
    cost = runtime.decoder.planner.costs.curve(1, 64, CONTEXT)
    samples = (read_samples([data / "traces" / f"{name}.jsonl"])[:TRACES] for name in COPYING)
    workloads = [encode_traces(each, runtime.tokenizer) for each in samples]
    rows, settings = [], {}
    for name, rule in RULES.items():
        best, settings[name] = max((speedup(workloads, cost, partial(rule, *each)), each) for each in GRID)
        rows.append([name, *settings[name], f"{best:.2f}"])
    print("Rows:", ", ".join(f"{rows} cost {cost[rows - 1]:.1f}" for rows in (1, 2, 4, 8, 16, 32)))
    print_table("Best settings", ["", "Match", "Draft", "Speed-up"], rows)
    return settings


def add_peer_setting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer-setting",
        type=int,
        nargs=2,
        metavar=("MATCH", "DRAFT"),
        help="for all peers, in place of each one's best",
    )


def chosen_settings(args: argparse.Namespace, runtime: Runtime) -> Settings:
    return dict.fromkeys(RULES, tuple(args.peer_setting)) if args.peer_setting else best_settings(args.data, runtime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl")
    parser.add_argument("-m", "--model", required=True)
    args = parser.parse_args()
    with closing(Runtime.open(Setup(args.model, n_ctx=N_CTX, kernels="stock"))) as runtime:
        best_settings(args.data, runtime)


if __name__ == "__main__":
    main()
