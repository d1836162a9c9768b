"""Other engines' drafting rules, for replay. SuffixDecoding is the real library; the rest follow their engines' rules.

Tokens are held as the characters of a string, so that searching for them is `str.find`.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product

import numpy as np

from echodraft import Drafter
from echodraft.config.engine import MODEL
from echodraft.tools.measure.replay import Drafting

Start = Callable[[list[int]], Drafting]  # starts a request from its prompt
LONGEST_DRAFT = 64


def add_drafter_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", default=MODEL, help="only its tokenizer is used")
    parser.add_argument("--no-suffix-decoding", action="store_true", help="leave out the peer from arctic-inference")


class _TextRule:
    def __init__(self, prompt: list[int]) -> None:
        self.text = ""
        self.extend(prompt)

    def extend(self, tokens: list[int]) -> None:
        self.text += "".join(map(chr, tokens))

    def finish(self) -> None:
        pass


class EarliestMatch(_TextRule):
    """transformers and vLLM: what followed the first occurrence of the longest suffix within a range of lengths."""

    def __init__(self, shortest: int, longest: int, length: int, prompt: list[int]) -> None:
        super().__init__(prompt)
        self.sizes = range(shortest, longest + 1)
        self.length = length

    def draft(self, limit: int) -> list[int]:
        at = 0
        following = ""
        for size in self.sizes:
            # A longer match cannot end before the shorter one does.
            at = self.text.find(self.text[-size:], max(at - 1, 0), -1)
            if at < 0:
                break
            following = self.text[at + size : at + size + min(self.length, limit)]
        return list(map(ord, following))


class NgramSimple(_TextRule):
    """llama.cpp: what followed the latest occurrence of the last `size` tokens, if that is at least as many."""

    def __init__(self, size: int, length: int, prompt: list[int]) -> None:
        super().__init__(prompt)
        self.size = size
        self.length = length

    def draft(self, limit: int) -> list[int]:
        at = self.text.rfind(self.text[-self.size :], 1, -2)
        following = self.text[at + self.size : -1][: self.length]
        if at < 0 or len(self.text) <= self.size + self.length + 2 or len(following) < self.size:
            return []
        return list(map(ord, following[:limit]))


class NgramMod(_TextRule):
    """llama.cpp: one table of the latest follower of each n-gram, shared by all requests and wiped after misses."""

    def __init__(self, table: dict[str, str], size: int, fewest: int, most: int, prompt: list[int]) -> None:
        self.table = table
        self.size = size
        self.fewest = fewest
        self.most = most
        self.indexed = 0
        self.misses = 0  # drafts in a row of which less than a quarter was accepted
        self.drafted = 0
        super().__init__(prompt)
        self._index()

    def _index(self) -> None:
        for at in range(self.indexed, len(self.text) - self.size):
            self.table[self.text[at : at + self.size]] = self.text[at + self.size]
        self.indexed = max(len(self.text) - self.size, 0)

    def draft(self, limit: int) -> list[int]:
        if self.indexed + 32 < len(self.text):
            self._index()
        context = self.text[-self.size :]
        draft = ""
        while len(draft) < min(self.most, limit) and context in self.table:
            follower = self.table[context]
            context = context[1:] + follower
            draft += follower
        self.drafted = len(draft) if len(draft) >= self.fewest else 0
        return list(map(ord, draft[: self.drafted]))

    def extend(self, tokens: list[int]) -> None:
        super().extend(tokens)
        if self.drafted:
            accepted = len(tokens) - 1
            self.misses = self.misses + 1 if accepted < self.drafted / 4 else 0
        if self.misses == 5:
            self.table.clear()
            self.indexed = self.misses = 0


class SuffixDecoding:
    _ids = count()

    def __init__(self, cache: object, depth: int, factor: float, least_probability: float, prompt: list[int]) -> None:
        self.cache = cache
        self.depth = depth
        self.factor = factor
        self.least_probability = least_probability
        self.id = next(self._ids)
        self.tokens = list(prompt)
        cache.start_request(self.id, np.array(prompt, np.int32))

    @classmethod
    def starter(cls, depth: int, factor: float, least_probability: float) -> Start:
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        return partial(cls, SuffixDecodingCache(max_tree_depth=depth), depth, factor, least_probability)

    def draft(self, limit: int) -> list[int]:
        context = self.tokens[-self.depth :]
        return self.cache.speculate(
            self.id, context, limit, max_spec_factor=self.factor, min_token_prob=self.least_probability
        ).token_ids

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.cache.add_active_response(self.id, tokens)

    def finish(self) -> None:
        self.cache.stop_request(self.id)


def fresh_drafters(*, suffix_decoding: bool) -> Iterator[tuple[str, Callable[[], Start]]]:
    """For each setting of each peer, yield the peer's name and a function that makes a drafter with no history."""
    if suffix_decoding:
        for depth, factor, least_probability in product((24, 64), (0.5, 1, 2, 4), (0.1, 0.5)):
            yield "SuffixDecoding", partial(SuffixDecoding.starter, depth, factor, least_probability)
    for longest, length in product((2, 6), (1, 2, 4, 10, 32)):
        yield "transformers", partial(_stateless, EarliestMatch, 1, longest, length)
    for shortest, length in product((2, 3, 5), (1, 2, 4, 10, 32)):
        yield "vLLM ngram", partial(_stateless, EarliestMatch, shortest, 8, length)
    for size, length in ((2, 2), (2, 16), (3, 3), (3, 32), (4, 4), (4, 8), (4, 48), (6, 6), (8, 8), (12, 12), (12, 48)):
        yield "ngram-simple", partial(_stateless, NgramSimple, size, length)
    for size, most in ((3, 2), (3, 16), (4, 4), (4, 32), (8, 4), (8, 12), (8, 64)):
        yield "ngram-mod", partial(_ngram_mod, size, 0, most)
    yield "ngram-mod", partial(_ngram_mod, 24, 48, 64)
    for length in (1, 2, 4, 8, 16, 64):
        yield "ngram-cache", partial(_ngram_cache, length)


def _stateless(rule: type, *settings: int) -> Start:
    return partial(rule, *settings)


def _ngram_mod(size: int, fewest: int, most: int) -> Start:
    shared_table: dict[str, str] = {}
    return partial(NgramMod, shared_table, size, fewest, most)


def _ngram_cache(length: int) -> Start:
    return Drafter([1.0] * (length + 1), rule="classic").start
