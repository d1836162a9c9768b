"""Write the general corpus that ships with echodraft, from a model's answers to the built-in prompts.

It can be interrupted, and goes on from the answers that it has left in the work folder.
"""

import argparse
import json
import lzma
import subprocess
import sys
from pathlib import Path

from echodraft.drafting.general import FILE_NAME

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # Apache 2.0
SETTINGS = "--limit 1100 -n 224 -c 768 -np 24"
MOST_BYTES = 3_000_000
TARGET = Path(__file__).parent.parent / "src/echodraft/drafting" / FILE_NAME


def pack(answers: Path) -> bytes:
    """Rows are sorted, since the order in which a batch finishes is not repeatable."""
    rows = map(json.loads, answers.read_bytes().splitlines())
    lines = sorted(json.dumps({"prompt": row["messages"][0]["content"], "output": row["output"]}) for row in rows)
    return lzma.compress("\n".join(lines).encode(), preset=9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the answers")
    cache = parser.parse_args().work / "general.edc"
    generate = [sys.executable, "-m", "echodraft", "cache", "generate", "-m", MODEL, "-o", cache, *SETTINGS.split()]
    subprocess.run(generate, check=True)
    packed = pack(Path(f"{cache}.answers.jsonl"))
    if len(packed) > MOST_BYTES:
        sys.exit(f"The corpus takes {len(packed):,} bytes, and at most {MOST_BYTES:,} are shipped.")
    TARGET.write_bytes(packed)


if __name__ == "__main__":
    main()
