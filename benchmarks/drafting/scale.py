"""Each job at its usual size and at ten times that: time should grow no faster, and memory stay in its bound."""

import argparse
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.harness.processes import ECHODRAFT, run
from benchmarks.harness.tables import print_table
from echodraft import Drafter
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.config.engine import MODEL
from echodraft.tools.measure.replay import Score, cost_curve, replay_output

CURVE = cost_curve("flat", 64)
OUTPUT = 100  # tokens of each short request, after a prompt of as many


def one_request(tokens: list[int]) -> tuple[float, float]:
    """Half the tokens are the prompt, and the rest are drafted."""
    half, started = len(tokens) // 2, time.perf_counter()
    request = Drafter(CURVE).start(tokens[:half])
    index = request._state
    replay_output(request, tokens[half:], 64, Score())
    return time.perf_counter() - started, index.index_bytes() / 1e6


def many_requests(tokens: list[int], count: int) -> tuple[float, float]:
    stream, drafter, started, most = cycle(tokens), Drafter(CURVE), time.perf_counter(), 0
    for _ in range(count):
        replay_output(drafter.start(list(islice(stream, OUTPUT))), list(islice(stream, OUTPUT)), 64, Score())
        most = max(most, drafter._lookup.rule._memory.history_bytes())
    return time.perf_counter() - started, most / 1e6


def build(corpus: Path, copies: int) -> tuple[float, float]:
    output = corpus.with_suffix(".scale.edc")
    done = run(*ECHODRAFT, "cache", "build", "-o", output, *[corpus] * copies)
    output.unlink()
    return done.seconds, done.peak_mb


def jobs(corpus: Path) -> Iterator[tuple[str, list[tuple[float, float]]]]:
    with corpus.open(encoding="utf-8") as file:
        tokens = open_tokenizer(MODEL).encode(file.read(12_000_000))
    yield "100,000 tokens in one request", [one_request(tokens[:size]) for size in (10**5, 10**6)]
    yield "One token 100,000 times", [one_request([7] * size) for size in (10**5, 10**6)]
    yield "10,000 requests", [many_requests(tokens, count) for count in (10**4, 10**5)]
    yield f"A corpus of {corpus.stat().st_size / 1e6:.0f} MB", [build(corpus, copies) for copies in (1, 10)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a large text, which is read ten times over for the larger build")
    rows = (
        [name, *(f"{seconds:.3g} s, {size:,.0f} MB" for seconds, size in results)]
        for name, results in jobs(parser.parse_args().corpus)
    )
    print_table("Time and memory", ["Job", "As it is", "Ten times the size"], rows)


if __name__ == "__main__":
    main()
