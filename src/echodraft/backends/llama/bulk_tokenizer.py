"""Tokenising a corpus with the fastest library that gives the model's own ids."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from itertools import count, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.llama.header import read_values
from echodraft.backends.llama.tokenizer import LlamaTokenizer
from echodraft.models.splitters import SPLITTER_NAMES, tokenizer_json
from echodraft.models.tokenizer import PROBE_TEXT, SAFE_CUT

Tokens = NDArray[np.int32]
_EncodeBatch = Callable[[list[str]], list[Tokens]]

_WORTH_SETTING_UP = 4_000_000  # bytes of corpus
_PIECE = 2048  # characters; tokie cuts long texts for its threads, and not always at safe places
_CHECK_EVERY = 256  # pieces
_CUT = re.compile(SAFE_CUT)
# Where tokie is known to differ: control bytes, and an apostrophe after white space other than a plain space.
_ORDINARY_BYTES = bytes([9, 10, *range(32, 256)])
_ODD_APOSTROPHE = re.compile(r"'(?<=[^\S ]')[stmdrvl]")


class Disagreement(Exception):
    """What was tokenised before this may be wrong too. From now on, llama.cpp does all the work."""


class BulkTokenizer:
    """Uses tokie where it can be trusted, spot-checked against llama.cpp, and llama.cpp for the rest."""

    def __init__(self, tokenizer: LlamaTokenizer, corpus_bytes: int) -> None:
        self._tokenizer = tokenizer
        self._fast = _matching_tokie(tokenizer) if corpus_bytes > _WORTH_SETTING_UP else None
        self._pieces_seen = count()

    @property
    def library(self) -> str:
        return "tokie" if self._fast else "llama.cpp"

    def encode(self, text: str) -> Tokens:
        fast = self._fast
        if not fast:
            return self._exact(text)
        pieces = list(_pieces(text))
        encoded = fast(pieces)
        for index, piece in enumerate(pieces):
            if (
                len(piece) > 4 * _PIECE
                or _ODD_APOSTROPHE.search(piece)
                or piece.encode().translate(None, _ORDINARY_BYTES)
            ):
                encoded[index] = self._exact(piece)
            elif next(self._pieces_seen) % _CHECK_EVERY == 0 and not np.array_equal(encoded[index], self._exact(piece)):
                self._fast = None
                raise Disagreement
        return np.concatenate(encoded)

    def _exact(self, text: str) -> Tokens:
        return self._tokenizer.encode_array(text, control=True)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while cut := _CUT.search(text, start + _PIECE):
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]


def _matching_tokie(tokenizer: LlamaTokenizer) -> _EncodeBatch | None:
    """Rebuild the GGUF file's tokenizer for tokie, and return it if it passes a probe."""
    import gguf

    try:
        import tokie
    except ImportError:
        return None
    keys = (f"tokenizer.ggml.{key}" for key in ("pre", "merges", "token_type"))
    splitter, merges, kinds = read_values(tokenizer.path, keys)
    if not (splitter and merges and kinds) or splitter not in SPLITTER_NAMES:
        return None
    ids = {name: token for token, name in enumerate(tokenizer.names)}
    description = tokenizer_json(splitter, ids, merges)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [
        {"id": token, "content": tokenizer.names[token], "special": True, **flags}
        for token, kind in enumerate(kinds)
        if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    ]
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_text(json.dumps(description), "utf-8")
            fast = tokie.Tokenizer.from_json(str(path))
    except Exception:  # whatever went wrong, llama.cpp can do the job
        return None

    def encode(texts: list[str]) -> list[Tokens]:
        tokens, lengths = fast.encode_batch_flat(texts, False)
        tokens = tokens.view(np.int32)
        return [tokens[start:end] for start, end in pairwise([0, *np.cumsum(lengths).tolist()])]

    probe = PROBE_TEXT + " ".join(added["content"] for added in description["added_tokens"][:8])
    return encode if np.array_equal(encode([probe])[0], tokenizer.encode_array(probe, control=True)) else None
