"""How long each server takes from its start until it serves, and the memory that it then holds."""

import argparse
import time
from pathlib import Path

import psutil

from benchmarks.harness.servers import OURS, PEERS, complete, server_command, serving
from benchmarks.harness.tables import machine, print_table, spread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = (OURS, *PEERS)
    seconds = {program: [] for program in programs}
    gigabytes = {}
    for program in programs * (args.rounds + 1):
        started = time.perf_counter()
        with serving(server_command(args, program, "")) as server:
            seconds[program].append(time.perf_counter() - started)
            complete(server, "One, two,", 2)
            gigabytes[program] = psutil.Process(server.pid).memory_info().rss / 1e9
    # The first start of each fills the page cache, and ours measures its cost curve, so that one is left out.
    rows = [[program, spread(seconds[program][1:], 1), f"{gigabytes[program]:.1f}"] for program in programs]
    print_table(f"On {machine()}:", [args.model.stem, "Seconds until it serves", "Resident GB"], rows)


if __name__ == "__main__":
    main()
