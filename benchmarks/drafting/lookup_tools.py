"""The classic rule and its caches beside llama.cpp's lookup tools. This measures drafting, not generation."""

import argparse
import json
import mmap
import os
import re
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.harness.processes import ECHODRAFT, run
from benchmarks.harness.tables import machine, print_table, spread
from benchmarks.inputs.linux_corpus import HELD_OUT, add_sizes_option, corpus_path
from echodraft import Drafter
from echodraft.backends.tokenizers import open_tokenizer

LONGEST_DRAFT = 8
SETTINGS = ("-c", 4096, "--spec-draft-n-max", LONGEST_DRAFT)
COLD_DRAFTS = 100
MOST_ATTEMPTS = 8


class Case(NamedTuple):
    name: str
    text: Path
    their_cache: Path | None = None
    our_cache: Path | None = None


class Replay(NamedTuple):
    drafted: float
    accepted: float
    microseconds: float  # for each drafted token
    load_ms: float
    peak_mb: float


def replay_arguments(model: Path, text: Path, cache: Path | None) -> list[object]:
    arguments = ["-m", model, "-f", text, *SETTINGS]
    if cache:
        arguments += ["-lcs", cache]
    return arguments


def their_replay(tools: Path, model: Path, case: Case) -> Replay:
    """The program may exit before its logging thread has written the figures. It is then run again."""
    program = tools / "llama-lookup-stats"
    for _ in range(MOST_ATTEMPTS):
        done = run(program, "--no-escape", *replay_arguments(model, case.text, case.their_cache))
        logged = {name: float(value) for name, value in re.findall(r"([nt]_\w+) += ([\d.]+)", done.log)}
        if "n_accept" in logged:  # the last of them
            microseconds = 1000 * logged["t_draft"] / logged["n_drafted"]
            return Replay(logged["n_drafted"], logged["n_accept"], microseconds, logged["t_draft_flat"], done.peak_mb)
    sys.exit(f"{program} logged no figures:\n{done.log[-2000:]}")


def our_replay(model: Path, case: Case) -> Replay:
    done = run(*ECHODRAFT, "replay", "--rule", "classic", "--json", *replay_arguments(model, case.text, case.our_cache))
    report = json.loads(done.output)
    return Replay(
        report["n_drafted"], report["n_accept"], report["draft_us_per_token"], report["load_ms"], done.peak_mb
    )


def build_caches(args: argparse.Namespace) -> list[Case]:
    """Build each corpus's cache with both programs, and print what ours took."""
    create = [args.tools[0] / "llama-lookup-create", "-m", args.model, "-c", 512, "--no-escape"]
    cases = []
    rows = []
    for size in args.sizes:
        corpus = corpus_path(args.corpora, size)
        their_cache = corpus.with_suffix(".bin")
        our_cache = corpus.with_suffix(".edc")
        if not their_cache.exists():  # it takes minutes, and 15 GB for the largest
            run(*create, "-f", corpus, "-lcs", their_cache.with_suffix(".part"))
            their_cache.with_suffix(".part").rename(their_cache)
        ours = run(*ECHODRAFT, "cache", "build", "-m", args.model, "-o", our_cache, corpus)
        costs = [f"{ours.seconds:.1f}", f"{ours.peak_mb:,.0f}"]
        file_sizes = [f"{cache.stat().st_size / 1e6:.1f}" for cache in (our_cache, their_cache)]
        rows.append([f"{size:g} MB", *costs, *file_sizes])
        cases.append(Case(f"Linux, {size:g} MB", args.corpora / HELD_OUT, their_cache, our_cache))
    header = ["Corpus", "Seconds to build ours", "Peak MB to build it", "Our file, MB", "llama.cpp's file, MB"]
    print_table(f"The corpus files, on {machine()}:", header, rows)
    return cases


def compare(args: argparse.Namespace, case: Case) -> dict[str, str]:
    """Ours runs before, between and after the two releases of llama.cpp."""
    ours = [our_replay(args.model, case)]
    theirs = []
    for tools in args.tools:
        theirs.append(their_replay(tools, args.model, case))
        ours.append(our_replay(args.model, case))
    b9222, current = theirs
    return {
        "µs a drafted token: b9222": f"{b9222.microseconds:.1f}",
        "µs a drafted token: current llama.cpp": f"{current.microseconds:.1f}",
        "µs a drafted token: echodraft": spread((own.microseconds for own in ours), 3),
        "b9222's time over ours": spread((b9222.microseconds / own.microseconds for own in ours), 0),
        "Tokens drafted, against b9222": f"{ours[0].drafted / b9222.drafted - 1:+.2%}",
        "Tokens accepted, against b9222": f"{ours[0].accepted / b9222.accepted - 1:+.2%}",
        "ms to load: b9222": f"{b9222.load_ms:,.0f}",
        "ms to load: current llama.cpp": f"{current.load_ms:,.0f}",
        "ms to load: echodraft": f"{median(own.load_ms for own in ours):.1f}",
        "Peak MB: current llama.cpp": f"{current.peak_mb:,.0f}",
        "Peak MB: b9222": f"{b9222.peak_mb:,.0f}",
        "Peak MB: echodraft": f"{median(own.peak_mb for own in ours):,.0f}",
    }


def cold_start(cache: Path, tokens: list[int]) -> str:
    """Time the first drafts from a cache that the system has dropped from memory."""
    with cache.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    request = Drafter([1.0] * (LONGEST_DRAFT + 1), static=cache, rule="classic").start(tokens[:2])
    opened_ms = 1000 * (time.perf_counter() - started)
    drafted_ms = []
    for token in tokens[2 : 2 + COLD_DRAFTS]:
        request.draft(LONGEST_DRAFT)
        request.extend([token])
        drafted_ms.append(1000 * (time.perf_counter() - started))
    return (
        f"From disk, our largest cache is open after {opened_ms:.1f} ms, has drafted once after {drafted_ms[0]:.1f}, "
        f"and {len(drafted_ms)} times after {drafted_ms[-1]:.0f}."
    )


def resident_megabytes(cache: Path) -> float:
    """Measure the memory that a mapped cache takes once every page has been touched."""
    before = psutil.Process().memory_info().rss
    with cache.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        sum(mapped[:: mmap.PAGESIZE])
        return (psutil.Process().memory_info().rss - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext/wiki.test.raw")
    parser.add_argument("corpora", type=Path, help="the folder that linux_corpus.py made; the caches go there too")
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF file, for its tokenizer")
    parser.add_argument(
        "--tools", type=Path, nargs=2, required=True, metavar=("B9222", "CURRENT"), help="llama.cpp's programs"
    )
    add_sizes_option(parser)
    args = parser.parse_args()
    cases = [Case("WikiText, no corpus", args.data / "wikitext/wiki.test.raw"), *build_caches(args)]
    columns = [compare(args, case) for case in cases]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table("Replaying a text:", ["Text and corpus", *(case.name for case in cases)], rows)
    largest = cases[-1]
    tokens = open_tokenizer(args.model).encode(largest.text.read_text("utf-8")[:2000])
    print(f"\n{cold_start(largest.our_cache, tokens)}")
    print(f"With every page touched, it takes {resident_megabytes(largest.our_cache):.0f} MB.")


if __name__ == "__main__":
    main()
