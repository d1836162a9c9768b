"""Constraining output with llguidance: all of it, or only the calls in otherwise free text."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import llguidance
import numpy as np

from echodraft.chat.constraints.digits import BoundedDigits
from echodraft.chat.constraints.thinking import Thinking
from echodraft.chat.constraints.vocabulary import Vocabulary
from echodraft.chat.constraints.wrapper import Mask, Wrapper
from echodraft.chat.formats.table import Format, Syntax
from echodraft.chat.gbnf.lark import lark_of
from echodraft.chat.request import ChatRequest
from echodraft.chat.rules import Function, Rules
from echodraft.chat.schema_limits import check_limits
from echodraft.chat.schemas import TYPES, Schema, properties_of, types_of
from echodraft.decoding.generation import Constraint
from echodraft.errors import EchodraftError

MAX_VALUES = 32_768  # in a schema
_MOST_PARSES = 512  # at once, under an ambiguous grammar; each step takes their square, and all other requests wait
_ITEMS_FOR_A_TOKEN = 8  # of the vocabulary, in one mask; enough for a wide class that is matched character by character
_USUAL_ITEMS = 50_000  # llguidance's own limit for one mask
_SHALLOW = 24  # values; any thread has the stack for these
_STACK_FOR_A_VALUE = 1 << 14  # bytes, of which few are touched
_stack_size_lock = threading.Lock()
_BAD_SCHEMA = (TypeError, ValueError, AttributeError, RecursionError)  # while one is walked


class Opening(NamedTuple):
    """How the prompt leaves the model."""

    format: Format
    opener: str  # with which it has opened the reasoning, or ""
    may_think: bool  # whether the model can open the reasoning itself
    several_calls: bool


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.end_tokens:
            raise EchodraftError("This model has no end token, so its output cannot be constrained.")
        self._vocabulary = vocabulary
        wrapper = llguidance.TokenizerWrapper(self._vocabulary)
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.end_tokens)

    def for_request(self, request: ChatRequest, opening: Opening) -> Constraint:
        format, rules, required = opening.format, Rules(), request.tools.choice == "required"
        syntax = format.calls[0]
        check_limits(request.schema, "The JSON schema")
        functions = [self._enforceable(function, format) for function in request.tools.callable()]
        if request.schema is None and not required:
            loose = [each if each.get("strict") else _loosened(each) for each in functions]
            begun = {
                trigger.encode(): self._rest_of_call(each, loose, request.tools.parallel)
                for trigger, each in format.by_trigger().items()
            }
            return BoundedDigits(_CallsOnly(begun, opening, self._vocabulary), self._vocabulary)
        several = opening.several_calls and request.tools.parallel and not request.tools.only
        calls = rules.calls(syntax, functions, several) if functions else ""
        schema = None if required else request.schema
        answer = rules.answer(format, opening.opener, opening.may_think, schema, request.strict, calls)
        return BoundedDigits(self.constraint(rules.grammar(answer)), self._vocabulary)

    def enforces_all(self, schema: Schema) -> bool:
        rules = Rules()
        with suppress(EchodraftError):
            return bool(self.constraint(rules.grammar(rules.json(schema, strict=True))))
        return False

    def for_gbnf(self, gbnf: str) -> Constraint:
        items = _USUAL_ITEMS + _ITEMS_FOR_A_TOKEN * len(self._vocabulary.tokens)
        limits = llguidance.LLParserLimits(max_items_in_row=_MOST_PARSES, step_max_items=items)
        return self.constraint(lark_of(gbnf), "The grammar", limits)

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

    def _rest_of_call(self, syntax: Syntax, functions: Sequence[Function], several: bool) -> "GrammarConstraint":
        rules = Rules()
        return self.constraint(rules.grammar(rules.after_trigger(syntax, functions, several)))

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

    def allowed(self) -> Mask:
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


class _CallsOnly(Wrapper):
    """Leaves reasoning and text free, and holds each call to the grammar from its trigger on.

    A call within the reasoning is only watched. If it breaks the grammar, the model must close its reasoning before
    it ends, since the parser would else take that call for the answer.
    """

    def __init__(self, calls: Mapping[bytes, GrammarConstraint], opening: Opening, vocabulary: Vocabulary) -> None:
        """`calls` has the grammar for what follows each trigger."""
        super().__init__(None)
        self._fresh, self._vocabulary = calls, vocabulary
        self._thinking = Thinking(opening.format, opening.opener)
        self._recent = b""
        self._call: GrammarConstraint | None = None  # it is `inner` too, unless it is only watched
        self._thought_wrongly = False

    def allowed(self) -> Mask | None:
        if not self._thought_wrongly:
            return super().allowed()
        mask = np.ones(len(self._vocabulary.pieces), np.bool_)
        mask[self._vocabulary.end_tokens] = False
        return mask

    def accept(self, token: int) -> None:
        super().accept(token)
        if not self.inner:
            self._follow(token)
        if self._call and self._call.matcher.is_stopped():
            self._call = self.inner = None

    def _follow(self, token: int) -> None:
        self._thinking.add(piece := self._vocabulary.pieces[token])
        if not self._thinking.opener:
            self._call, self._thought_wrongly = None, False
        tokens = [token]
        if not self._call:
            text = self._recent + piece
            trigger = next((each for each in self._fresh if each in text), None)
            self._recent = b"" if trigger else text[-max(map(len, self._fresh)) :]
            if trigger:
                self._call, tokens = (
                    self._fresh[trigger].restarted(),
                    self._vocabulary.spelled(text.partition(trigger)[2]),
                )
        if self._call and self._call.matcher.try_consume_tokens(tokens) < len(tokens):
            self._call, self._thought_wrongly = None, bool(self._thinking.opener)
        self.inner = None if self._thinking.opener else self._call
