"""Where a pass's time goes: each step of a layer, the ops that are fused in it, and its barriers."""

import argparse
import random
import re
import statistics
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from benchmarks.harness.tables import machine, print_table
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig

LONGEST_DRAFT = 64  # larger passes are prompts, which want logits for their last row alone


def without_layer(ops: str) -> str:
    return re.sub(r"blk\.\d+\.|\.weight|:\w+", "", ops).lower()


def profile(backend: LlamaBackend, rows: int, context: int, passes: int) -> list[list[str]]:
    request = backend.context.hook
    choose = random.Random(0)
    step_seconds = defaultdict(list)  # for each kind of step, its total in each pass
    pass_seconds = []
    for _ in range(passes):
        tokens = choose.choices(range(backend.vocabulary_size), k=rows)
        request.start_timing()
        started = time.perf_counter()
        backend.forward(Batch([BatchEntry(0, tokens, rows if rows <= LONGEST_DRAFT else 1)]))
        pass_seconds.append(time.perf_counter() - started)
        steps = defaultdict(list)
        for ops, barriers, _, taken in request.stop_timing():
            steps[without_layer(ops), barriers].append(taken)
        for step, times in steps.items():
            step_seconds[step].append(sum(times))
        backend.truncate(0, context)

    total = statistics.median(pass_seconds)
    table = []
    for (ops, barriers), times in steps.items():
        taken = statistics.median(step_seconds[ops, barriers])
        table.append([ops, str(len(times)), str(barriers), f"{1e6 * taken / len(times):,.1f}", f"{taken / total:.1%}"])
    by_pass = zip(pass_seconds, *step_seconds.values(), strict=True)
    outside = statistics.median(whole - sum(parts) for whole, *parts in by_pass)
    table.append(["Outside the graph", "1", "", f"{1e6 * outside:,.1f}", f"{outside / total:.1%}"])
    all_barriers = sum(barriers * len(times) for (_, barriers), times in steps.items())
    return [*table, ["The pass", "1", str(all_barriers), f"{1e6 * total:,.1f}", "100%"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--passes", type=int, default=15)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    config = EngineConfig(model=args.model, n_ctx=args.context + max(args.rows), threads=args.threads, slots=1)
    with closing(open_llama(config, Kernels(instruction_set=instruction_set()))) as backend:
        prompt = random.Random(1).choices(range(backend.vocabulary_size), k=args.context)
        for start in range(0, len(prompt), backend.max_rows):
            backend.forward(Batch([BatchEntry(0, prompt[start : start + backend.max_rows], 1)]))
        for rows in args.rows:
            header = ["Step", "Times a pass", "Barriers each", "Microseconds each", "Share of the pass"]
            table = profile(backend, rows, args.context, args.passes)
            print_table(f"{args.model.stem}, rows: {rows}. On {machine(args.threads)}:", header, table)


if __name__ == "__main__":
    main()
