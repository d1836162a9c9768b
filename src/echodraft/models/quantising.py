"""Quantising a converted model with llama.cpp."""

import re
import subprocess
import sys
from collections import deque
from pathlib import Path

from echodraft.util.errors import EchodraftError
from echodraft.util.progress import progress

# Smaller types are poor without an importance matrix.
QUANTS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)
_TENSOR_LINE = re.compile(r"\[ *(\d+)/ *(\d+)\]")
# The path is replaced before any import, since Python would otherwise look in the user's current folder.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; from echodraft.backends.llama.quantiser import main; main(*sys.argv[1:4])"
)


def quantise(source: Path, target: Path, quant: str, name: str) -> None:
    """llama.cpp's one call takes minutes and cannot be interrupted, so it runs in a process of its own."""
    command = [sys.executable, "-c", _PROGRAM, str(source), str(target), quant, *sys.path]
    last_lines = deque[str](maxlen=1)
    shown = 0.0
    with (
        progress(f"Quantising {name} to {quant}", 100) as advance,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process,
    ):
        try:
            for line in process.stderr or ():
                last_lines.append(line.strip())
                if found := _TENSOR_LINE.match(line):
                    percent = 100 * int(found[1]) / int(found[2])
                    advance(percent - shown)
                    shown = percent
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        cause = "".join(last_lines) or f"status {process.returncode}"
        raise EchodraftError(f"llama.cpp could not quantise {name} to {quant} ({cause:.200}). Is the disk full?")
