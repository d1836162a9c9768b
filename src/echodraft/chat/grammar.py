"""Constraining output with llguidance: all of it, or only the calls in otherwise free text."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from echodraft.chat.formats.table import Format
from echodraft.chat.gbnf import lark_spellings
from echodraft.chat.request import ChatRequest
from echodraft.chat.rules import Function, Rules
from echodraft.chat.schema_limits import check_limits
from echodraft.chat.schemas import TYPES, properties_of, types_of
from echodraft.decoding.generation import Constraint
from echodraft.errors import EchodraftError
from echodraft.tokenizer import Tokenizer

MAX_VALUES = 32_768  # in a schema
_MOST_PARSES = 512  # at once, under an ambiguous grammar; each step takes their square, and all other requests wait
_SHALLOW = 24  # values; any thread has the stack for these
_STACK_FOR_A_VALUE = 1 << 14  # bytes, of which few are touched
_stack_size_lock = threading.Lock()
_BAD_SCHEMA = (TypeError, ValueError, AttributeError, RecursionError)  # while one is walked


class Opening(NamedTuple):
    """How the prompt leaves the model."""

    format: Format
    thinking: str  # see Rules.answer
    several_calls: bool


class Grammars:
    """Compiles grammars for one tokenizer. `pieces` spell out the control tokens that a grammar may name."""

    def __init__(self, tokenizer: Tokenizer, pieces: Sequence[bytes]) -> None:
        if not tokenizer.end_tokens:
            raise EchodraftError("This model has no end token, so its output cannot be constrained.")
        self._vocabulary = _Vocabulary(tokenizer, pieces)
        wrapper = llguidance.TokenizerWrapper(self._vocabulary)
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))

    def for_request(self, request: ChatRequest, opening: Opening) -> Constraint:
        format, rules, required = opening.format, Rules(), request.tools.choice == "required"
        syntax = format.calls[0]
        check_limits(request.schema, "The JSON schema")
        functions = [self._enforceable(function, format) for function in request.tools.callable()]
        if request.schema is None and not required:
            trigger = syntax.opener if syntax.opener in syntax.written else syntax.written.partition("NAME")[0]
            loose = [each if each.get("strict") else _loosened(each) for each in functions]
            call = rules.call(syntax, loose, syntax.written.partition(trigger)[2])
            return _CallsOnly(self.constraint(rules.grammar(call)), trigger, opening, self._vocabulary)
        several = opening.several_calls and request.tools.parallel and not request.tools.only
        calls = rules.calls(syntax, functions, several) if functions else ""
        answer = rules.answer(format, opening.thinking, None if required else request.schema, request.strict, calls)
        return self.constraint(rules.grammar(answer))

    def for_gbnf(self, gbnf: str) -> Constraint:
        regular, recursive = lark_spellings(gbnf)
        with suppress(EchodraftError):
            return self.constraint(regular)
        return self.constraint(recursive, "The grammar", llguidance.LLParserLimits(max_items_in_row=_MOST_PARSES))

    def constraint(
        self, lark: str, subject: str = "The JSON schema", limits: llguidance.LLParserLimits | None = None
    ) -> "GrammarConstraint":
        if (values := sum(map(lark.count, "{[,\n"))) > MAX_VALUES:
            raise EchodraftError(f"{subject} cannot be enforced: it holds more than {MAX_VALUES:,} values.")
        compile = partial(
            llguidance.LLMatcher,
            self._tokenizer,
            llguidance.LLMatcher.grammar_from_lark(lark),
            log_level=0,
            limits=limits,
        )
        matcher = compile() if values <= _SHALLOW else _with_stack(compile, _STACK_FOR_A_VALUE * values)
        if matcher.is_error():
            raise EchodraftError(f"{subject} cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return GrammarConstraint(matcher, len(self._vocabulary.tokens))

    def _enforceable(self, function: Function, format: Format) -> Function:
        """Try a function's schema alone, so that an error can name it. Unless it is strict, less is enforced."""
        subject, rules = f"The schema of the function {function['name']!r}", Rules()
        try:
            check_limits(function.get("parameters"), subject)
            self.constraint(rules.grammar(rules.calls(format.calls[0], [function], False)), subject)
        except _BAD_SCHEMA as error:
            if not function.get("strict"):
                check_limits((loose := _loosened(function))["parameters"], subject)
                return loose
            raise error if isinstance(error, EchodraftError) else EchodraftError(f"{subject} is not valid.") from None
        return function


def _with_stack(work: Callable[[], llguidance.LLMatcher], size: int) -> llguidance.LLMatcher:
    """llguidance recurses along references and properties, with no limit, and overflowing a stack ends the process."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            usual = threading.stack_size(((size >> 20) + 8) << 20)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _loosened(function: Function) -> Function:
    """Keep the names and the types of the arguments, and nothing that goes deeper."""
    root = function.get("parameters") or {}
    properties = {
        key: {"type": sorted(types)} if (types := types_of(shape, root) & TYPES) else {}
        for key, shape in properties_of(root).items()
    }
    required = [key for key in properties if isinstance(root.get("required"), list) and key in root["required"]]
    return {"name": function["name"], "parameters": {"properties": properties, "required": required}}


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self.matcher = matcher
        self._size = size

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        return self.matcher.compute_ff_tokens()

    def valid_length(self, tokens: Sequence[int]) -> int:
        return self.matcher.validate_tokens(list(tokens))

    def restarted(self) -> "GrammarConstraint":
        return GrammarConstraint(self.matcher.deep_copy(), self._size)

    def _check(self) -> None:
        if self.matcher.is_error():
            raise EchodraftError(f"The grammar failed: {self.matcher.get_error().splitlines()[0][:300]}")


class _CallsOnly:
    """Leaves reasoning and text free, and holds each call to the grammar from its opener on."""

    def __init__(self, call: GrammarConstraint, trigger: str, opening: Opening, vocabulary: "_Vocabulary") -> None:
        self._fresh, self._trigger, self._vocabulary = call, trigger.encode(), vocabulary
        self._opener, self._closer = (marker.encode() for marker in opening.format.reasoning[0])
        self._thinking = opening.thinking == "open"
        self._text = bytearray()  # since the start, the reasoning or the last call
        self._call: GrammarConstraint | None = None

    def allowed(self) -> NDArray[np.bool_] | None:
        return self._call.allowed() if self._call else None

    def accept(self, token: int) -> None:
        if self._call:
            self._call.accept(token)
            self._call = None if self._call.matcher.is_stopped() else self._call
            return
        piece = self._vocabulary.pieces[token]
        self._text += piece
        self._thinking |= self._text[: len(self._opener) + 8].lstrip().startswith(self._opener)
        awaited = self._closer if self._thinking else self._trigger
        if (at := self._text.find(awaited, max(0, len(self._text) - len(piece) - len(awaited)))) < 0:
            return
        del self._text[: at + len(awaited)]
        if not self._thinking:
            call, begun = self._fresh.restarted(), self._vocabulary.spelled(bytes(self._text))
            self._call = call if call.matcher.try_consume_tokens(begun) == len(begun) else None
            self._text.clear()
        self._thinking = False

    def forced(self) -> list[int]:
        return self._call.forced() if self._call else []

    def valid_length(self, tokens: Sequence[int]) -> int:
        return self._call.valid_length(tokens) if self._call else len(tokens)


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer, pieces: Sequence[bytes]) -> None:
        self._tokenizer, self.pieces = tokenizer, pieces
        self.tokens = [piece or name.encode() for piece, name in zip(pieces, tokenizer.names, strict=True)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.eos_token_id = min(tokenizer.end_tokens)
        self.bos_token_id = None
        self._single_bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        data = text if isinstance(text, bytes) else text.encode()
        tokens = self._tokenizer.encode(data.decode(errors="replace"), control=True)
        # Part of a character, or a tokenizer that adds a space: spell the bytes out.
        return tokens if b"".join(self.pieces[token] for token in tokens) == data else self.spelled(data)

    def spelled(self, data: bytes) -> list[int]:
        return [self._single_bytes[byte] for byte in data if byte in self._single_bytes]
