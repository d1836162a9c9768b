"""What a cache holds, whichever file format it came from."""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from echodraft.drafting.ngram_files.count_table import CountArrays
from echodraft.drafting.ngram_files.counts import Counts, NgramCounter, Tokens, by_order
from echodraft.models.tokenizer import Tokenizer

CLASSIC_ORDERS = (1, 2, 3, 4)
CORPUS_ORDERS = (2, 4, 8)


class VocabularyId(NamedTuple):
    size: int
    fingerprint: str

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> "VocabularyId | None":
        return cls(tokenizer.size, tokenizer.fingerprint) if tokenizer else None


class StoredOutput(NamedTuple):
    """An output, after the last `lead` tokens of its prompt."""

    tokens: Tokens
    lead: int


@dataclass
class Cache:
    """A built cache has tables and a dynamic one has texts; a merged one may have both."""

    identity: VocabularyId | None = None
    tables: list[CountArrays] = field(default_factory=list)
    texts: list[StoredOutput] = field(default_factory=list)
    packed_pieces: bytes = b""  # lets `cache info` show text without the model
    token_limit: int = 0  # every token id is under this
    llama_format: bool = False

    @classmethod
    def of(
        cls,
        counts: Sequence[Counts],
        texts: Sequence[StoredOutput],
        identity: VocabularyId | None,
        pieces: dict[int, bytes],
    ) -> "Cache":
        arrays = [text.tokens for text in texts]
        for part in counts:
            arrays += [np.flatnonzero(np.bincount(column)).astype(np.int32) for column in part.grams().T]
        used = np.unique(np.concatenate(arrays)).tolist() if arrays else []
        spelled = {token: pieces[token].decode("latin-1") for token in used if token in pieces}
        packed = zlib.compress(json.dumps(spelled, separators=(",", ":")).encode(), 1)
        limit = used[-1] + 1 if used else 0
        return cls(identity, [CountArrays.of(part) for part in counts], list(texts), packed, limit)

    def pieces(self) -> dict[int, bytes]:
        spelled = json.loads(zlib.decompress(self.packed_pieces)) if self.packed_pieces else {}
        return {int(token): piece.encode("latin-1") for token, piece in spelled.items()}

    def counts(self, text_orders: Sequence[int] = ()) -> list[Counts]:
        """Return the tables' counts, plus the texts' counts for the given orders."""
        return by_order([*(table.counts() for table in self.tables), *count_texts(self.texts, text_orders)])

    def as_corpus(self) -> "Cache":
        """Count any texts into the tables, since a static cache is read through its tables alone."""
        if not self.texts:
            return self
        return replace(self, tables=[CountArrays.of(part) for part in self.counts(CORPUS_ORDERS)], texts=[])


def count_texts(texts: Sequence[StoredOutput], orders: Sequence[int]) -> Iterable[Counts]:
    for order in orders:
        counter = NgramCounter(order)
        for text in texts:
            counter.add(text.tokens, text.lead)
        yield counter.total()


def pieces_of(tokenizer: Tokenizer | None) -> dict[int, bytes]:
    if tokenizer is None:
        return {}
    return {token: piece or tokenizer.names[token].encode() for token, piece in enumerate(tokenizer.pieces)}
