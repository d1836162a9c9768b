"""Learning the heads that the benchmarks use."""

import os
import subprocess
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from benchmarks.harness.processes import ECHODRAFT


def learned_heads(model: Path, work: Path, minutes: Sequence[float]) -> dict[float, Path]:
    """Return a head for each total of minutes. Each goes on from the last one's answers, in a cache of their own."""
    heads = {}
    environment = os.environ | {"ECHODRAFT_CACHE": str(work / "learning")}
    for before, total in pairwise([0, *minutes]):
        heads[total] = work / f"{model.stem}-{total:g}.safetensors"
        if not heads[total].exists():
            command = [*ECHODRAFT, "learn", "-m", model, "--minutes", total - before, "-o", heads[total]]
            subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, check=True)
    return heads
