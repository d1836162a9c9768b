"""Tokens a second beside busy processes: the default threads over the best fixed number of them."""

import argparse
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from benchmarks.harness.processes import ECHODRAFT
from benchmarks.harness.servers import complete, serving
from benchmarks.harness.tables import machine, print_table, spread
from echodraft.util.machine import default_threads


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def measure(servers: dict[str, httpx.Client], rounds: int, tokens: int) -> dict[str, list[float]]:
    speeds = {name: [] for name in servers}
    for _ in range(rounds):
        for name in random.sample(list(servers), len(servers)):
            result = complete(servers[name], "1, 2, 3, 4, 5,", tokens)
            speeds[name].append(result.tokens / (result.prefill_s + result.decode_s))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2, 0], help="processes, in this order")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160)
    args = parser.parse_args()
    flags = {"Default": []} | {f"-t {threads}": ["-t", threads] for threads in range(1, default_threads() + 1)}
    rows = []
    with ExitStack() as stack:
        serve = [*ECHODRAFT, "serve", "-m", args.model, "-c", 512, "--no-draft"]
        servers = {name: stack.enter_context(serving(serve + more)) for name, more in flags.items()}
        for count in args.busy:
            with busy_processes(count):
                speeds = measure(servers, args.rounds, args.tokens)
            ratios = [default / max(fixed) for default, *fixed in zip(*speeds.values(), strict=True)]
            rows.append([count, *(spread(each, 1) for each in speeds.values()), spread(ratios)])
    print_table(f"{args.model.stem} on {machine()}:", ["Busy processes", *flags, "Default over the best fixed"], rows)


if __name__ == "__main__":
    main()
