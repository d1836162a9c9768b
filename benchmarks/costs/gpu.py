"""The figures for a GPU: what a pass costs, whether drafting is exact, and speed. llama.cpp must be built for it."""

import argparse
import random
import statistics
import sys
from contextlib import closing

from benchmarks.costs.passes import local, measure
from benchmarks.harness.processes import ECHODRAFT, run
from benchmarks.harness.tables import print_table, spread
from echodraft.backends.machine import describe_machine
from echodraft.backends.opening import open_backend
from echodraft.config.engine import MODEL, EngineConfig
from echodraft.decoding.backend import BatchEntry
from echodraft.models.llama_library import api

ROWS = (1, 2, 4, 8, 16, 32, 64)
CONTEXT = 512


def pass_costs(config: EngineConfig) -> list[list[str]]:
    def draw(count: int) -> list[int]:
        return random.choices(range(3, 256), k=count)

    with closing(open_backend(config, 256).backend) as backend:
        for _ in range(CONTEXT // 128):
            backend.forward([BatchEntry(0, draw(128), 1)])
        timer, rows = local(backend, CONTEXT), []
        for count in ROWS:
            times = measure({"all": timer, "one": lambda tokens: timer(tokens[:1])}, count, 9, draw)
            ratios = (many / one for many, one in zip(times["all"], times["one"], strict=True))
            rows.append([count, f"{1000 * statistics.median(times['all']):.1f}", spread(ratios)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=MODEL)
    parser.add_argument("-ngl", type=int, default=-1, help="layers on the GPU; 0 tries this script without one")
    parser.add_argument("options", nargs="*", help="for verify and bench, after --, such as -f PROMPTS")
    args = parser.parse_args()
    if args.ngl and not api.llama_supports_gpu_offload():
        sys.exit("This llama.cpp was built for the CPU alone. docs/install.md says how to build it for a GPU.")
    print(describe_machine(), api.llama_print_system_info().decode(), sep="\n")
    costs = pass_costs(EngineConfig(model=args.model, n_ctx=2 * CONTEXT, slots=1, gpu_layers=args.ngl))
    print_table(f"A pass at {CONTEXT} tokens of context", ["Rows", "ms", "Over one row"], costs)
    for job in (["verify"], ["verify", "--exact"], ["bench"], ["bench", "--exact"]):
        print(f"\n{' '.join(job)}\n{run(*ECHODRAFT, *job, '-m', args.model, '-ngl', args.ngl, *args.options).output}")


if __name__ == "__main__":
    main()
