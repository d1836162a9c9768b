"""llama.cpp's cache file: records of int32[4] n-gram padded with -1, int32 n, then n (token, count) pairs."""

import mmap
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from echodraft.drafting.ngram_files.cache import CLASSIC_ORDERS
from echodraft.drafting.ngram_files.counts import TOKEN_BITS, Counts, run_starts
from echodraft.drafting.ngram_files.own_format import Unreadable

_HEAD = 5  # words before a record's pairs
_TOKEN_LIMIT = 1 << TOKEN_BITS


def read(data: bytes | mmap.mmap) -> list[Counts]:
    """The format has no header or checksum, so check every field. A cut between two records cannot be seen."""
    words = np.frombuffer(data, np.int32, len(data) // 4)
    listed = words.data  # a memoryview, which is far quicker to index one word at a time
    starts = []
    at = 0
    while at + _HEAD <= len(words):
        followers = listed[at + 4]
        if followers <= 0 or not 0 <= listed[at] < _TOKEN_LIMIT:
            break
        starts.append(at)
        at += _HEAD + 2 * followers
    if 4 * at != len(data):
        impossible_first_record = len(starts) == 1 and at > len(words) and listed[4] >= _TOKEN_LIMIT
        if not starts or impossible_first_record:
            raise Unreadable("is not a cache file of echodraft or llama.cpp, or is cut off")
        raise Unreadable(f"is cut off or damaged near record {len(starts):,} (read as a llama.cpp cache)")
    heads = np.add.outer(np.array(starts), np.arange(_HEAD))
    ngrams = words[heads[:, :4]]
    sizes = words[heads[:, 4]]
    pairs = np.delete(words, heads.ravel()).reshape(-1, 2)
    orders = (ngrams >= 0).sum(axis=1)
    padded_well = ((ngrams == -1) == (np.arange(4) >= orders[:, None])).all() and ngrams.min() >= -1
    ids_fit = pairs[:, 0].min() >= 0 and max(ngrams.max(), pairs[:, 0].max()) < _TOKEN_LIMIT
    if not (padded_well and ids_fit and pairs[:, 1].min() > 0):
        raise Unreadable("is damaged: it holds impossible token ids or counts (read as a llama.cpp cache)")
    parts = []
    for order in np.unique(orders):
        chosen = orders == order
        own = pairs[np.repeat(chosen, sizes)]
        grams = np.column_stack([np.repeat(ngrams[chosen, :order], sizes[chosen], axis=0), own[:, 0]])
        parts.append(Counts.of(grams, own[:, 1]))
    return parts


def write(parts: Sequence[Counts], file: BinaryIO) -> None:
    for part in parts:
        if part.order not in CLASSIC_ORDERS or not len(part.keys):
            continue
        grams = part.grams()
        starts = run_starts(grams[:, :-1])
        heads = np.full((len(starts), _HEAD), -1, np.int32)
        heads[:, : part.order] = grams[starts, :-1]
        heads[:, 4] = np.diff(starts, append=len(grams))
        pairs = np.column_stack([grams[:, -1], part.counts.astype(np.int32)]).ravel()
        file.write(np.insert(pairs, np.repeat(2 * starts, _HEAD), heads.ravel()).data)
