"""The time of one drafting step through the Python API, by the length of the context, and the cost of indexing it."""

import argparse
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.drafting.peer_rules import LONGEST_DRAFT, Start, SuffixDecoding, add_drafter_options
from benchmarks.harness.tables import machine, print_table, spread
from echodraft import Drafter
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.models.tokenizer import Tokenizer
from echodraft.tools.measure.replay import SLOPES, Drafting, cost_curve


def our_start(curve: str) -> Start:
    return Drafter(cost_curve(curve, LONGEST_DRAFT)).start


def step_microseconds(request: Drafting, following: list[int]) -> float:
    steps = [[token] for token in following]
    started = time.perf_counter()
    for tokens in steps:
        request.draft(LONGEST_DRAFT)
        request.extend(tokens)
    return 1e6 * (time.perf_counter() - started) / len(steps)


def indexing_cost(tokenizer: Tokenizer, text: str) -> tuple[float, float]:
    """Return the index's bytes a token, and the time to build it over the time to tokenise the text."""
    drafter = Drafter()
    started = time.perf_counter()
    tokens = tokenizer.encode(text)
    tokenised = time.perf_counter()
    request = drafter.start(tokens)
    indexed = time.perf_counter()
    return request._request._state.index_bytes() / len(tokens), (indexed - tokenised) / (tokenised - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    add_drafter_options(parser)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1_000, 4_000, 16_000, 64_000, 128_000])
    parser.add_argument("--steps", type=int, default=1_000, help="in a round")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    tokenizer = open_tokenizer(args.model)
    tokens = tokenizer.encode(args.text.read_text("utf-8"))
    longest = max(args.contexts)
    needed = longest + args.rounds * args.steps
    if len(tokens) < needed:
        parser.error(f"{args.text} has {len(tokens):,} tokens, and {needed:,} are needed.")

    drafters = {f"echodraft, {curve} curve": partial(our_start, curve) for curve in SLOPES}
    if not args.no_suffix_decoding:
        drafters["SuffixDecoding, its defaults"] = partial(SuffixDecoding.starter, 64, 1.0, 0.1)
    times = defaultdict(list)
    indexing = []
    for end in range(longest, needed, args.steps):  # in a round, every context ends before the same tokens
        following = tokens[end : end + args.steps]
        for context in args.contexts:
            for name, new_drafter in drafters.items():
                start = new_drafter()
                times[name, context].append(step_microseconds(start(tokens[end - context : end]), following))
        indexing.append(indexing_cost(tokenizer, tokenizer.decode(tokens[end - longest : end])))

    rows = [[f"{context:,}", *(spread(times[name, context], 1) for name in drafters)] for context in args.contexts]
    print_table(f"Microseconds to draft and add a token, on {machine()}:", ["Tokens of context", *drafters], rows)
    sizes, shares = zip(*indexing, strict=True)
    print(f"\nThe index takes {spread(sizes, 0)} bytes a token, and {spread(shares)} of the time of tokenising.")


if __name__ == "__main__":
    main()
