"""The share of real text that a draft head's short list covers, for lists of several sizes.

Each text is cut into requests of a short prompt and an answer. A token of the answer is covered if it is among the
common tokens, has come up earlier in its own request, or is among the first of a script that the request uses.
"""

import argparse
from collections import Counter
from pathlib import Path

from benchmarks.harness.tables import markdown
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.drafting.heads.likely_tokens import LikelyTokens
from echodraft.drafting.heads.short_list import COMMON_TOKENS

PROMPT_TOKENS = 200
ANSWER_TOKENS = 800
MOST_CHARACTERS = 300_000
SIZES = (COMMON_TOKENS // 2, COMMON_TOKENS, COMMON_TOKENS * 2)


def coverage(tokens: list[int], common: set[int], likely: LikelyTokens) -> float:
    request_tokens = PROMPT_TOKENS + ANSWER_TOKENS
    covered = []
    for start in range(0, len(tokens) - request_tokens, request_tokens):
        added = set()
        scripts = Counter()
        for position, token in enumerate(tokens[start : start + request_tokens]):
            if position >= PROMPT_TOKENS:
                covered.append(token in common or token in added)
            added.add(token)
            added.update(likely.suggested_by([token], scripts))
    return sum(covered) / len(covered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabulary", type=Path, help="a GGUF file, which needs no weights")
    parser.add_argument("texts", type=Path, nargs="+", help="each file's name heads a column")
    args = parser.parse_args()
    tokenizer = open_tokenizer(args.vocabulary)
    likely = LikelyTokens(tokenizer)
    ranked = list(dict.fromkeys(likely.common()))
    texts = [tokenizer.encode(path.read_text("utf-8")[:MOST_CHARACTERS]) for path in args.texts]
    rows = []
    for size in SIZES:
        common = set(ranked[:size])
        label = f"**{size:,}**" if size == COMMON_TOKENS else f"{size:,}"
        rows.append([label, *(f"{coverage(tokens, common, likely):.1%}" for tokens in texts)])
    print(markdown(["Common tokens", *(path.stem for path in args.texts)], rows))


if __name__ == "__main__":
    main()
