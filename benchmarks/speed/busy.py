"""Tokens a second beside busy processes: the default threads over the best fixed number of them."""

import argparse
import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness.processes import ECHODRAFT
from benchmarks.harness.servers import complete, serving
from benchmarks.harness.tables import machine, print_table, spread
from echodraft.util.machine import default_threads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2, 0], help="processes, in this order")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160)
    args, rows = parser.parse_args(), []
    flags = {"Default": []} | {f"-t {threads}": ["-t", threads] for threads in range(1, default_threads() + 1)}
    with ExitStack() as stack:
        serve = [*ECHODRAFT, "serve", "-m", args.model, "-c", 512, "--no-draft"]
        servers = {name: stack.enter_context(serving(serve + more)) for name, more in flags.items()}
        for busy in args.busy:
            speeds = {name: [] for name in servers}
            with ExitStack() as load:
                for _ in range(busy):
                    load.callback(load.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"])).kill)
                for name in (name for _ in range(args.rounds) for name in random.sample(list(servers), len(servers))):
                    result = complete(servers[name], "1, 2, 3, 4, 5,", args.tokens)
                    speeds[name].append(result["tokens"] / (result["read_s"] + result["decode_s"]))
            ratios = (own / max(fixed) for own, *fixed in zip(*speeds.values(), strict=True))
            rows.append([busy, *(spread(each, 1) for each in speeds.values()), spread(ratios)])
    print_table(f"{args.model.stem} on {machine()}:", ["Busy processes", *flags, "Default over the best fixed"], rows)


if __name__ == "__main__":
    main()
