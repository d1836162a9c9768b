"""Which tokens of a large vocabulary are worth a draft head's time. docs/benchmarks.md has how much text they cover."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

from echodraft.drafting.general import answers_of
from echodraft.models.tokenizer import Tokenizer

_MOST_MARKS = 256  # control tokens; some vocabularies go on with thousands that are unused
_OF_A_SCRIPT = 8192  # tokens
_SIGN_OF_A_SCRIPT = 4  # tokens; fewer may be just a name or a formula


class LikelyTokens:
    """Tokenizers learn common pieces first, so a low id stands for a high frequency where nothing better is known."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def common(self) -> Iterator[int]:
        """Yield all tokens, some more than once: control tokens, then those of the general corpus, then the others."""
        tokenizer, added = self._tokenizer, set(self._tokenizer.added_tokens)
        marks = [*tokenizer.control_tokens.values(), *(at for at, name in enumerate(tokenizer.names) if name in added)]
        counts = Counter(chain.from_iterable(answer for _, answer in answers_of(tokenizer)))
        yield from tokenizer.end_tokens
        yield from sorted(marks)[:_MOST_MARKS]
        yield from (token for token, _ in counts.most_common())
        yield from range(tokenizer.size)

    def suggested_by(self, tokens: Iterable[int], seen: Counter[str]) -> list[int]:
        """Return the first tokens of each script that a request has just proved to use. `seen` counts its tokens."""
        suggested = []
        for script in filter(None, map(self._script, tokens)):
            seen[script] += 1
            if seen[script] == _SIGN_OF_A_SCRIPT:
                suggested += self._by_script[script][:_OF_A_SCRIPT]
        return suggested

    @cached_property
    def _by_script(self) -> dict[str, list[int]]:
        tokens = defaultdict(list)
        for token in range(self._tokenizer.size):
            tokens[self._script(token)].append(token)
        return tokens

    def _script(self, token: int) -> str:
        """Name the script of a token's first letter outside ASCII, such as CJK or CYRILLIC, if it has one."""
        piece = self._tokenizer.pieces[token]
        if piece.isascii():
            return ""
        letters = (each for each in piece.decode(errors="ignore") if each.isalpha() and not each.isascii())
        return unicodedata.name(next(letters, "\0"), "").partition(" ")[0]
