"""Other engines' drafting rules, for replay. SuffixDecoding is the real library; the rest follow their engines' rules.

Tokens are held as the characters of a string, so that searching for them is `str.find`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product

import numpy as np

from echodraft import Drafter
from echodraft.tools.measure.replay import Drafting

Start = Callable[[list[int]], Drafting]  # starts a request from its prompt


class _Searching:
    def __init__(self, prompt: list[int]) -> None:
        self.text = ""
        self.extend(prompt)

    def extend(self, tokens: list[int]) -> None:
        self.text += "".join(map(chr, tokens))

    def finish(self) -> None:
        pass


class EarliestMatch(_Searching):
    """transformers and vLLM: what followed the first occurrence of the longest suffix within a range of lengths."""

    def __init__(self, shortest: int, longest: int, length: int, prompt: list[int]) -> None:
        super().__init__(prompt)
        self.sizes, self.length = range(shortest, longest + 1), length

    def draft(self, limit: int) -> list[int]:
        at, end = 0, -1
        for size in self.sizes:
            if (at := self.text.find(self.text[-size:], max(at - 1, 0), -1)) < 0:
                break
            end = at + size
        return [] if end < 0 else list(map(ord, self.text[end : end + min(self.length, limit)]))


class NgramSimple(_Searching):
    """llama.cpp: what followed the latest occurrence of the last `size` tokens, if that is at least as many."""

    def __init__(self, size: int, length: int, prompt: list[int]) -> None:
        super().__init__(prompt)
        self.size, self.length = size, length

    def draft(self, limit: int) -> list[int]:
        at = self.text.rfind(self.text[-self.size :], 1, -2)
        following = self.text[at + self.size : -1][: self.length]
        if at < 0 or len(self.text) <= self.size + self.length + 2 or len(following) < self.size:
            return []
        return list(map(ord, following[:limit]))


class NgramMod(_Searching):
    """llama.cpp: one table of the latest follower of each n-gram, shared by all requests and wiped after misses."""

    def __init__(self, table: dict[str, str], size: int, fewest: int, most: int, prompt: list[int]) -> None:
        self.table, self.size, self.fewest, self.most = table, size, fewest, most
        self.indexed = self.misses = self.drafted = 0
        super().__init__(prompt)
        self._index()

    def _index(self) -> None:
        for at in range(self.indexed, len(self.text) - self.size):
            self.table[self.text[at : at + self.size]] = self.text[at + self.size]
        self.indexed = max(len(self.text) - self.size, 0)

    def draft(self, limit: int) -> list[int]:
        if self.indexed + 32 < len(self.text):
            self._index()
        context, draft = self.text[-self.size :], ""
        while len(draft) < min(self.most, limit) and (follower := self.table.get(context)):
            context, draft = context[1:] + follower, draft + follower
        self.drafted = len(draft) if len(draft) >= self.fewest else 0
        return list(map(ord, draft[: self.drafted]))

    def extend(self, tokens: list[int]) -> None:
        super().extend(tokens)
        if self.drafted:
            self.misses = self.misses + 1 if len(tokens) - 1 < self.drafted / 4 else 0
        if self.misses == 5:
            self.table.clear()
            self.indexed = self.misses = 0


class SuffixDecoding:
    _ids = count()

    def __init__(self, cache: object, depth: int, factor: float, least: float, prompt: list[int]) -> None:
        self.cache, self.depth, self.factor, self.least = cache, depth, factor, least
        self.id, self.tokens = next(self._ids), list(prompt)
        cache.start_request(self.id, np.array(prompt, np.int32))

    @classmethod
    def starter(cls, depth: int, factor: float, least: float) -> Start:
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        return partial(cls, SuffixDecodingCache(max_tree_depth=depth), depth, factor, least)

    def draft(self, limit: int) -> list[int]:
        context = self.tokens[-self.depth :]
        return self.cache.speculate(
            self.id, context, limit, max_spec_factor=self.factor, min_token_prob=self.least
        ).token_ids

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.cache.add_active_response(self.id, tokens)

    def finish(self) -> None:
        self.cache.stop_request(self.id)


def settings() -> Iterator[tuple[str, str, Callable[[], Start]]]:
    """Yield each peer's name, a setting, and a function that makes a fresh drafter with it."""
    for depth, factor, least in product((24, 64), (0.5, 1, 2, 4), (0.1, 0.5)):
        yield "SuffixDecoding", f"{depth=} {factor=} {least=}", partial(SuffixDecoding.starter, depth, factor, least)
    for longest, length in product((2, 6), (1, 2, 4, 10, 32)):
        yield "transformers", f"{longest=} {length=}", partial(partial, EarliestMatch, 1, longest, length)
    for shortest, length in product((2, 3, 5), (1, 2, 4, 10, 32)):
        yield "vLLM ngram", f"{shortest=} {length=}", partial(partial, EarliestMatch, shortest, 8, length)
    for size, length in ((2, 2), (2, 16), (3, 3), (3, 32), (4, 4), (4, 8), (4, 48), (6, 6), (8, 8), (12, 12), (12, 48)):
        yield "ngram-simple", f"{size=} {length=}", partial(partial, NgramSimple, size, length)
    for size, fewest, most in (
        (3, 0, 2),
        (3, 0, 16),
        (4, 0, 4),
        (4, 0, 32),
        (8, 0, 4),
        (8, 0, 12),
        (8, 0, 64),
        (24, 48, 64),
    ):
        yield "ngram-mod", f"{size=} {fewest=} {most=}", lambda a=(size, fewest, most): partial(NgramMod, {}, *a)
    for length in (1, 2, 4, 8, 16, 64):
        yield "ngram-cache", f"{length=}", lambda n=length: Drafter([1.0] * (n + 1), rule="classic").start
