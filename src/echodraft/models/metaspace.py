"""The spaces that Hugging Face's Metaspace puts before text, which llama.cpp's own prefix does not imitate."""

import re
from collections.abc import Collection

# In a converted file, in place of llama.cpp's prefix: "first" or "always", as in tokenizer.json.
PREPEND_SCHEME_KEY = "echodraft.tokenizer.prepend_scheme"


class Metaspace:
    """A space goes before the whole text or, unless `only_first`, before each run of text between special tokens.

    Text that already begins with a space gets no other.
    """

    def __init__(self, control_tokens: Collection[str], added_tokens: Collection[str], *, only_first: bool) -> None:
        self._only_first = only_first
        self._added = _splitting_at(added_tokens)
        self._added_or_control = _splitting_at([*added_tokens, *control_tokens])

    def prefixed(self, text: str, *, control: bool) -> str:
        special = self._added_or_control if control else self._added
        parts = special.split(text, maxsplit=1 if self._only_first else 0)  # text and special tokens, in turn
        for index in range(0, 1 if self._only_first else len(parts), 2):
            if parts[index] and not parts[index].startswith((" ", "▁")):
                parts[index] = " " + parts[index]
        return "".join(parts)


def _splitting_at(names: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # with no names, it never matches
    return re.compile(f"({alternatives})")
