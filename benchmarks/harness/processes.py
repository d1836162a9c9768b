"""Running the programs that are measured."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ECHODRAFT = (sys.executable, "-m", "echodraft")
# Linux counts a parent's peak memory as its child's too, so a small process starts the one that is measured.
_MEASURE = """
import os, sys, time
usage_file, *command = sys.argv[1:]
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(usage_file, "w") as file:
    print(time.perf_counter() - started, usage.ru_maxrss, file=file)
sys.exit(1 if status else 0)
"""


@dataclass(frozen=True)
class Run:
    output: str
    log: str
    seconds: float
    peak_mb: float


def run(*command: object) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        usage_file = Path(folder, "usage")
        measuring = [sys.executable, "-I", "-S", "-c", _MEASURE, usage_file, *map(str, command)]
        done = subprocess.run(measuring, capture_output=True)
        log = done.stderr.decode(errors="replace")
        if done.returncode:
            sys.exit(f"{command[0]} failed:\n{log[-2000:]}")
        seconds, peak_kibibytes = map(float, usage_file.read_text().split())
    return Run(done.stdout.decode(), log, seconds, peak_kibibytes * 1024 / 1e6)
