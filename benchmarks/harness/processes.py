"""Running the programs that are measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

ECHODRAFT = (sys.executable, "-m", "echodraft")


@dataclass(frozen=True)
class Run:
    output: str
    log: str
    seconds: float
    peak_mb: float


def run(*command: object) -> Run:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = status
        output.seek(0)
        log.seek(0)
        peak_mb = usage.ru_maxrss * 1024 / 1e6
        result = Run(output.read().decode(), log.read().decode(errors="replace"), seconds, peak_mb)
    if status:
        sys.exit(f"{command[0]} failed:\n{result.log[-2000:]}")
    return result


def run_once(record: Path, *command: object) -> Run:
    """Run a command that takes minutes, unless `record` holds an earlier run of it."""
    if not record.exists():
        record.write_text(json.dumps(asdict(run(*command))))
    return Run(**json.loads(record.read_text()))
