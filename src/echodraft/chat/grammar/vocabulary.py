"""A tokenizer as constraints need it: the bytes of each token, and the tokens for a text that must be written."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property

from echodraft.chat.grammar.trie import Trie
from echodraft.chat.templates.escaping import any_of
from echodraft.models.tokenizer import Tokenizer


class Vocabulary:
    """`pieces` spell out the control tokens that a constraint may name. llguidance reads the other attributes."""

    def __init__(self, tokenizer: Tokenizer, pieces: Sequence[bytes]) -> None:
        self._tokenizer = tokenizer
        self.pieces = pieces
        self.end_tokens = sorted(tokenizer.end_tokens)
        self.tokens = [piece or name.encode() for piece, name in zip(pieces, tokenizer.names, strict=True)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.eos_token_id = min(tokenizer.end_tokens, default=None)
        self.bos_token_id = None
        self.single_bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        added = set(tokenizer.added_tokens)
        self._whole = {name: token for name, token in tokenizer.control_tokens.items() if pieces[token]}
        self._whole |= {
            name: token
            for token, name in enumerate(tokenizer.names)
            if name in added and pieces[token] == name.encode()
        }
        self._splitter = re.compile(f"({any_of(self._whole)})")

    def __call__(self, text: str | bytes) -> list[int]:
        """Return the tokens with which the model itself would write this text, within a longer one."""
        data = text if isinstance(text, bytes) else text.encode()
        tokens = []
        # Tokenizers add or drop spaces beside a control token, so the text between two is tokenised alone.
        for index, part in enumerate(self._splitter.split(data.decode(errors="surrogateescape"))):
            if index % 2:  # every second part is a name that the splitter matched
                tokens.append(self._whole[part])
            else:
                for run in filter(None, re.split("([\udc80-\udcff]+)", part)):  # bytes of an incomplete character
                    tokens += self._plain(run.encode(errors="surrogateescape"))
        return tokens

    def spelled(self, data: bytes) -> list[int]:
        """Return a token for each byte."""
        return [self.single_bytes[byte] for byte in data if byte in self.single_bytes]

    def beginning_with(self, start: bytes) -> list[int]:
        def beginning(token: int) -> bytes:
            return self.pieces[token][: len(start)]

        tokens = self._by_piece
        return tokens[bisect_left(tokens, start, key=beginning) : bisect_right(tokens, start, key=beginning)]

    @cached_property
    def trie(self) -> Trie:
        return Trie(self.pieces)

    @cached_property
    def _by_piece(self) -> list[int]:
        return sorted(range(len(self.pieces)), key=self.pieces.__getitem__)

    def _plain(self, data: bytes) -> list[int]:
        for encode in (self._tokenizer.encode, self._tokenizer.encode_continuation):
            tokens = encode(data.decode(errors="replace"))
            if b"".join(self.pieces[token] for token in tokens) == data:
                return tokens
        return self.spelled(data)
