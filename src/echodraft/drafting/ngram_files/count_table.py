"""Laying counts out as the hash table that `csrc/drafter/count_table.h` reads in place, and reading them back."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from echodraft import _core
from echodraft.drafting.ngram_files.counts import TOKEN_BITS, Counts, Tokens, Words, run_starts

_LOAD = 0.82  # the share of slots that are used


@dataclass(frozen=True)
class CountArrays:
    order: int
    narrow: bool  # every token id fits 16 bits
    homes: int  # slots that a hash can point to; a few more follow for overflow
    slots: Words
    followers: Words
    large_counts: Words

    @classmethod
    def of(cls, counts: Counts) -> "CountArrays":
        grams = counts.grams()
        narrow = bool(grams.max() < 1 << 16)
        starts = run_starts(grams[:, :-1])
        sizes = np.diff(starts, append=len(grams))
        contexts = grams[starts, :-1]
        tokens = grams[:, -1].astype(np.uint32)
        del grams

        # Linear probing, all at once: in order of their homes, each context takes the first free slot from its own.
        homes = int(len(starts) / _LOAD) + 1
        home = ((_hash(contexts) >> np.uint64(32)) * np.uint64(homes) >> np.uint64(32)).astype(np.int64)
        ranking = np.argsort(home, kind="stable")
        ranks = np.arange(len(ranking))
        places = np.maximum.accumulate(home[ranking] - ranks) + ranks

        keys = _key_words(contexts, narrow)
        slots = np.zeros((max(homes, int(places[-1]) + 1) + 1, keys.shape[1] + 2), np.uint32)
        slots[places, :-2] = keys[ranking]
        slots[places + 1, -2] = sizes[ranking]
        slots[:, -2] = np.cumsum(slots[:, -2])
        slots[places, -1] = _summaries(tokens, counts.counts, starts, sizes)[ranking]

        origins = np.repeat(starts[ranking] - slots[places, -2], sizes[ranking])
        origins += np.arange(len(origins))
        moved = counts.counts[origins]
        bits = _count_bits(narrow)
        most = np.uint32((1 << bits) - 1)
        large = np.flatnonzero(moved >= most)
        followers = tokens[origins] << np.uint32(bits) | np.minimum(moved, most)
        large_counts = np.concatenate([large, moved[large]]).astype(np.uint32)
        return cls(counts.order, narrow, homes, slots.ravel(), followers, large_counts)

    def counts(self) -> Counts:
        slots = self._rows()
        keys = np.ascontiguousarray(slots[:-1, :-2])
        contexts = (keys.view(np.uint16) if self.narrow else keys)[:, : self.order]
        bits = _count_bits(self.narrow)
        grams = np.empty((len(self.followers), self.order + 1), np.int32)
        grams[:, :-1] = np.repeat(contexts, np.diff(slots[:, -2]), axis=0)
        grams[:, -1] = self.followers >> bits
        counts = self.followers & np.uint32((1 << bits) - 1)
        places, values = self.large_counts.reshape(2, -1)
        counts[places] = values
        return Counts.of(grams, counts)

    def is_consistent(self) -> bool:
        """Whether `counts` can read it. Checksums catch accidents; this catches a file that was written wrong."""
        begins = self._rows()[:, -2].astype(np.int64)
        places, values = self.large_counts.reshape(2, -1)
        spans_followers = begins[0] == 0 and begins[-1] == len(self.followers) and (np.diff(begins) >= 0).all()
        keys_fit = self.narrow or (self._rows()[:, :-2] < 1 << TOKEN_BITS).all()
        counted = (self.followers % np.uint32(1 << _count_bits(self.narrow))).all() and values.all()
        large_fit = (places < len(self.followers)).all() and (values < 2**31).all()
        return bool(spans_followers and keys_fit and counted and large_fit)

    def native(self, token_limit: int) -> _core.CountTable:
        return _core.CountTable(
            self.order, self.narrow, self.homes, token_limit, self.slots, self.followers, self.large_counts
        )

    def _rows(self) -> Words:
        key_words = (self.order + 1) // 2 if self.narrow else self.order
        return self.slots.reshape(-1, key_words + 2)


def _count_bits(narrow: bool) -> int:
    return 32 - (16 if narrow else TOKEN_BITS)


def _hash(contexts: Tokens) -> NDArray[np.uint64]:
    """This must equal `hash_step` in csrc/drafter/tokens.h."""
    hashes = np.full(len(contexts), 0x243F6A8885A308D3, np.uint64)
    for column in contexts.T[::-1]:
        hashes ^= column.astype(np.uint64)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _key_words(contexts: Tokens, narrow: bool) -> Words:
    if not narrow:
        return contexts.astype(np.uint32)
    padded = np.pad(contexts, ((0, 0), (0, contexts.shape[1] % 2)))
    return padded.astype(np.uint16, order="C").view(np.uint32)


def _summaries(tokens: Words, counts: Words, starts: NDArray[np.intp], sizes: NDArray[np.intp]) -> Words:
    """Pack each context's commonest follower, its share and the size of the total, which is all most lookups need."""
    totals = np.add.reduceat(counts, starts, dtype=np.int64)
    highest = np.maximum.reduceat(counts, starts)
    leaders = np.flatnonzero(counts == np.repeat(highest, sizes))
    top = tokens[leaders[np.searchsorted(leaders, starts)]]  # of equals, the lowest id
    share = 32 * highest.astype(np.int64) // totals
    total_bits = np.minimum(np.frexp(totals)[1], 31).astype(np.int64)
    summaries: Words = (top | share << TOKEN_BITS | total_bits << 27).astype(np.uint32)
    return summaries
