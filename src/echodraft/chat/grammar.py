"""Constraining output with llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from echodraft.chat.request import ChatRequest
from echodraft.errors import EchodraftError
from echodraft.tokenizer import Tokenizer

# Endless white space is valid JSON, and small models fall into it.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,24}"}


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return a schema as the right side of a rule in llguidance's Lark dialect."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_tokens:
            raise EchodraftError("This model has no end token, so its output cannot be constrained.")
        self._size = tokenizer.size
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))

    def for_request(self, request: ChatRequest) -> "GrammarConstraint":
        """Allow one call of a function that may be called, or else an answer of the request's shape."""
        rules = {} if request.tools.choice == "required" else {"answer": json_rule(request.schema or {})}
        for index, function in enumerate(request.tools.callable()):
            opening = json.dumps(f'{{"name": {json.dumps(function["name"])}, "arguments": ')
            shape = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
            rules[f"call{index}"] = f'{opening} arguments{index} "}}"\narguments{index}: {json_rule(shape)}'
        lines = [f"start: {' | '.join(rules)}", *(f"{name}: {rule}" for name, rule in rules.items())]
        return self.constraint("\n".join(lines))

    def constraint(self, lark: str) -> "GrammarConstraint":
        matcher = llguidance.LLMatcher(self._tokenizer, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0][:300]
            raise EchodraftError(f"The JSON schema cannot be enforced: {cause}")
        return GrammarConstraint(matcher, self._size)


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def valid_length(self, tokens: Sequence[int]) -> int:
        return self._matcher.validate_tokens(list(tokens))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise EchodraftError(f"The grammar failed: {self._matcher.get_error().splitlines()[0][:300]}")


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [piece or name.encode() for piece, name in zip(tokenizer.pieces, tokenizer.names, strict=True)]
        self.special_token_ids = [token for token, piece in enumerate(tokenizer.pieces) if not piece]
        self.eos_token_id = min(tokenizer.end_tokens)
        self.bos_token_id = None
        self._single_bytes = {piece[0]: token for token, piece in enumerate(tokenizer.pieces) if len(piece) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        data = text if isinstance(text, bytes) else text.encode()
        tokens = self._tokenizer.encode(data.decode(errors="replace"))
        if b"".join(self._tokenizer.pieces[token] for token in tokens) == data:
            return tokens
        # Part of a character, or a tokenizer that adds a space: spell the bytes out.
        return [self._single_bytes[byte] for byte in data if byte in self._single_bytes]
