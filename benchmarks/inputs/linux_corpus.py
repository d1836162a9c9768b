"""Cut the corpora and the held-out text for `lookup_tools.py` from a Linux source tree."""

import argparse
import random
from pathlib import Path

SIZES_MB = (25, 100, 541)
HELD_OUT_EVERY = 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    files = sorted(path for path in args.tree.rglob("*") if path.suffix in (".c", ".rst") and path.is_file())
    random.Random(0).shuffle(files)  # so that a small corpus is a fair sample of the large one
    texts = [path.read_bytes().decode(errors="ignore").encode() for path in files]
    args.work.mkdir(parents=True, exist_ok=True)
    (args.work / "held-out.txt").write_bytes(b"".join(texts[::HELD_OUT_EVERY]))
    del texts[::HELD_OUT_EVERY]
    corpus = b"".join(texts)
    for size in SIZES_MB:
        (args.work / f"linux-{size}.txt").write_bytes(corpus[: corpus.rindex(b"\n", 0, size * 10**6)])


if __name__ == "__main__":
    main()
