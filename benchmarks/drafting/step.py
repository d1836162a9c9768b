"""The drafter's own costs through the Python API: a step at two context lengths, and indexing a prompt."""

import argparse
import time
from pathlib import Path

from benchmarks.drafting.peer_rules import SuffixDecoding
from benchmarks.harness.tables import print_table, spread
from echodraft import Drafter
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.config.engine import MODEL
from echodraft.tools.measure.replay import Drafting, cost_curve

CONTEXTS = (1_000, 128_000)
STEPS = 1_000
ROUNDS = 9


def step_us(request: Drafting, following: list[int]) -> float:
    steps = [[token] for token in following]
    started = time.perf_counter()
    for tokens in steps:
        request.draft(64)
        request.extend(tokens)
    return 1e6 * (time.perf_counter() - started) / len(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text of at least 140,000 tokens")
    text = parser.parse_args().text.read_text("utf-8")
    tokenizer = open_tokenizer(MODEL)
    tokens = tokenizer.encode(text)
    starters = {
        "echodraft, steep curve": lambda: Drafter(cost_curve("steep", 64)).start,
        "echodraft, flat curve": lambda: Drafter(cost_curve("flat", 64)).start,
        "SuffixDecoding, its defaults": lambda: SuffixDecoding.starter(64, 1.0, 0.1),
    }
    times = {name: {context: [] for context in CONTEXTS} for name in starters}
    shares, sizes = [], []
    for turn in range(ROUNDS):
        at = CONTEXTS[-1] + turn * STEPS
        for context in CONTEXTS:
            for name, make in starters.items():
                times[name][context].append(step_us(make()(tokens[at - context : at]), tokens[at : at + STEPS]))
        prompt, drafter = tokenizer.decode(tokens[at - CONTEXTS[-1] : at]), Drafter()
        started = time.perf_counter()
        encoded = tokenizer.encode(prompt)
        tokenised = time.perf_counter()
        request = drafter.start(encoded)
        shares.append((time.perf_counter() - tokenised) / (tokenised - started))
        sizes.append(request._state.index_bytes() / len(encoded))
    rival = times["SuffixDecoding, its defaults"][CONTEXTS[-1]]
    rows = []
    for name, by_context in times.items():
        short, long = by_context.values()
        ratios = ([a / b for a, b in zip(long, other, strict=True)] for other in (short, rival))
        rows.append([name, spread(short, 1), spread(long, 1), *map(spread, ratios)])
    header = ["", "1,000 tokens, µs", "128,000 tokens, µs", "Long over short", "Over SuffixDecoding"]
    print_table("draft + extend", header, rows)
    print(f"\nIndexing: {spread(sizes, 0)} bytes a token, in {spread(shares)} of the time of tokenising.")


if __name__ == "__main__":
    main()
