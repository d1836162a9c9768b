"""Building a static cache: cut documents into blocks, tokenise the blocks on all cores, and count in order."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from echodraft.drafting.ngram_files.cache import Cache, VocabularyId, pieces_of
from echodraft.drafting.ngram_files.corpus import Document
from echodraft.drafting.ngram_files.counts import NgramCounter, Tokens, by_order
from echodraft.models.tokenizer import SAFE_CUT, Tokenizer
from echodraft.util.errors import EchodraftError

Encode = Callable[[str], Tokens]

_LAST_CUT = re.compile(f".*{SAFE_CUT}", re.DOTALL)
_LAST_CUT_AT_SPACE = re.compile(f".*{SAFE_CUT}(?= [^ ])", re.DOTALL)
_LONGEST_UNCUT = 1 << 20
_JOB_CHARACTERS = 1 << 17


@dataclass(frozen=True)
class _Block:
    text: str
    opens_document: bool


def build_cache(
    documents: Iterable[Document], tokenizer: Tokenizer, encode: Encode, orders: Sequence[int], threads: int
) -> tuple[Cache, int]:
    """Return the cache and the number of tokens read. No n-gram spans two documents, so parts merge exactly."""
    counters = [NgramCounter(order) for order in orders]
    tail = np.empty(0, np.int32)  # of the block before, for the n-grams that span a cut
    total = 0
    for tokens, opens_document in tokenise(documents, tokenizer, encode, threads):
        lead = tail[:0] if opens_document else tail
        joined = np.concatenate([lead, tokens])
        for counter in counters:
            counter.add(joined, len(lead))
        tail = joined[-max(orders) :]
        total += len(tokens)
    counts = by_order(counter.total() for counter in counters)
    if not counts:
        raise EchodraftError("The inputs hold no text to build a cache from.")
    return Cache.of(counts, [], VocabularyId.of(tokenizer), pieces_of(tokenizer)), total


def tokenise(
    documents: Iterable[Document], tokenizer: Tokenizer, encode: Encode, threads: int
) -> Iterator[tuple[Tokens, bool]]:
    """Yield the tokens of each block in order, and whether it opens a document."""
    adds_space = tokenizer.decode(tokenizer.encode("a")) in (" a", "▁a")

    def run(job: list[_Block]) -> list[tuple[Tokens, bool]]:
        return [(encode(block.text), block.opens_document) for block in job]

    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[list[tuple[Tokens, bool]]]] = deque()
        for job in _jobs(block for document in documents for block in _blocks(document, adds_space)):
            running.append(pool.submit(run, job))
            if len(running) > 8 * threads:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()


def _blocks(document: Document, adds_space: bool) -> Iterator[_Block]:
    """SentencePiece puts a space before each text, so for it a cut must fall on a space, and swallow it."""
    last_cut = _LAST_CUT_AT_SPACE if adds_space else _LAST_CUT
    pending = ""
    opens = True
    for more in document:
        cut = last_cut.match(pending)
        if cut or len(pending) > _LONGEST_UNCUT:
            end = cut.end() if cut else len(pending)
            yield _Block(pending[:end], opens)
            if cut and adds_space:
                end += 1
            pending = pending[end:]
            opens = False
        pending += more
    if pending:
        yield _Block(pending, opens)


def _jobs(blocks: Iterable[_Block]) -> Iterator[list[_Block]]:
    job: list[_Block] = []
    size = 0
    for block in blocks:
        job.append(block)
        size += len(block.text)
        if size >= _JOB_CHARACTERS:
            yield job
            job = []
            size = 0
    yield job
