"""Cut the corpora and the held-out text for `lookup_tools.py` from a Linux source tree."""

import argparse
import random
from pathlib import Path

HELD_OUT = "held-out.txt"
HELD_OUT_EVERY = 400  # files


def add_sizes_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", type=float, nargs="+", default=[25, 100, 541], help="of the corpora, in MB, rising")


def corpus_path(folder: Path, megabytes: float) -> Path:
    return folder / f"linux-{megabytes:g}.txt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("corpora", type=Path, help="the folder to write to")
    add_sizes_option(parser)
    args = parser.parse_args()
    files = sorted(path for path in args.tree.rglob("*") if path.suffix in (".c", ".rst") and path.is_file())
    random.Random(0).shuffle(files)  # so that a small corpus is a fair sample of the large one
    texts = [path.read_bytes().decode(errors="ignore").encode() for path in files]
    args.corpora.mkdir(parents=True, exist_ok=True)
    (args.corpora / HELD_OUT).write_bytes(b"".join(texts[::HELD_OUT_EVERY]))
    del texts[::HELD_OUT_EVERY]
    corpus = b"".join(texts)
    for size in args.sizes:
        last_line_end = corpus.rindex(b"\n", 0, int(size * 1e6))
        corpus_path(args.corpora, size).write_bytes(corpus[:last_line_end])


if __name__ == "__main__":
    main()
