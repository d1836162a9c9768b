"""The share of real text that a draft head's short list covers, for lists of several sizes.

Each text is cut into requests of a short prompt and an answer. A token of the answer is covered if it is among the
common tokens, has come up earlier in its own request, or is among the first of a script that the request uses.
"""

import argparse
from collections import Counter
from itertools import islice
from pathlib import Path

from benchmarks.harness.tables import print_table
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.drafting.heads.likely_tokens import LikelyTokens
from echodraft.drafting.heads.short_list import COMMON_TOKENS

PROMPT, ANSWER, MOST_CHARACTERS = 200, 800, 300_000
SIZES = (8192, 16_384, 32_768, 65_536)


def coverage(tokens: list[int], common: set[int], likely: LikelyTokens | None) -> float:
    covered = []
    for start in range(0, len(tokens) - PROMPT - ANSWER, PROMPT + ANSWER):
        own, scripts = set(), Counter()
        for at, token in enumerate(tokens[start : start + PROMPT + ANSWER]):
            covered += [token in common or token in own] * (at >= PROMPT)
            own.update([token], likely.suggested_by([token], scripts) if likely else ())
    return sum(covered) / len(covered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabulary", type=Path, help="a GGUF file, which needs no weights")
    parser.add_argument("texts", type=Path, nargs="+")
    args = parser.parse_args()
    tokenizer = open_tokenizer(args.vocabulary)
    likely = LikelyTokens(tokenizer)
    ranked, rows = dict.fromkeys(likely.common()), []
    for path in args.texts:
        tokens = tokenizer.encode(path.read_text("utf-8")[:MOST_CHARACTERS])
        cases = [*((size, likely) for size in SIZES), (COMMON_TOKENS, None)]
        rows.append([path.stem, *(f"{coverage(tokens, set(islice(ranked, size)), by):.1%}" for size, by in cases)])
    header = ["Common tokens", *(f"{size:,}" for size in SIZES), f"{COMMON_TOKENS:,} without scripts"]
    print_table(f"{tokenizer.size:,} tokens", header, rows)


if __name__ == "__main__":
    main()
