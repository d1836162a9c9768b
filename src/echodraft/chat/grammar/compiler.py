"""Making a request's constraint: a grammar for all of its output, or only for the calls in otherwise free text."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import NamedTuple

import llguidance
import regex

from echodraft.chat.formats.definition import Format
from echodraft.chat.grammar.compiled import CompiledGrammars
from echodraft.chat.grammar.constraints.digits import BoundedDigits
from echodraft.chat.grammar.constraints.strict_calls import BareCalls, StrictCalls, bare_starts
from echodraft.chat.grammar.constraints.thinking import ReasoningTracker
from echodraft.chat.grammar.gbnf.automaton import GbnfConstraint
from echodraft.chat.grammar.gbnf.derivatives import LeftRecursion
from echodraft.chat.grammar.gbnf.recursion import is_recursive, without_direct_left_recursion
from echodraft.chat.grammar.gbnf.syntax import parse_gbnf
from echodraft.chat.grammar.gbnf.to_lark import lark_of
from echodraft.chat.grammar.guidance import GrammarConstraint, Guidance, Unenforceable
from echodraft.chat.grammar.lark_writer import Function, LarkWriter
from echodraft.chat.grammar.schema_limits import check_limits
from echodraft.chat.grammar.schema_widening import has_large_numbers, with_patterns, without_lookarounds
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.chat.request import ChatRequest, Tools
from echodraft.chat.schemas import TYPES, Schema, properties_of, types_of
from echodraft.decoding.generation import Constraint
from echodraft.util.errors import EchodraftError

_MOST_PARSES = 512  # at once, under an ambiguous grammar; each step takes their square, and all other requests wait
_ITEMS_FOR_A_TOKEN = 8  # of the vocabulary, in one mask; enough for a wide class that is matched character by character
_USUAL_ITEMS = 50_000  # llguidance's own limit for one mask
_BAD_SCHEMA = (TypeError, ValueError, AttributeError, RecursionError)  # while one is walked
_SCHEMA = "The JSON schema"


class PromptEnding(NamedTuple):
    """How the prompt leaves the model."""

    format: Format
    prompt: str  # its end, which may have opened the reasoning
    may_think: bool  # whether the model can open the reasoning itself
    several_calls: bool


class GrammarCompiler:
    """Makes the constraints of requests, for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.end_tokens:
            raise EchodraftError("This model has no end token, so its output cannot be constrained.")
        self._vocabulary, self._guidance = vocabulary, Guidance(vocabulary)
        self._compiled = CompiledGrammars(self._guidance)

    def fresh(self) -> "GrammarCompiler":
        """Return one for the same vocabulary that remembers none of this one's grammars."""
        other = copy(self)
        other._compiled = CompiledGrammars(self._guidance)
        return other

    def for_request(self, request: ChatRequest, ending: PromptEnding) -> Constraint:
        check_limits(request.schema, _SCHEMA)
        functions = [self._enforceable(function, ending.format) for function in request.tools.callable()]
        constraint: Constraint
        if request.tools.choice == "required":
            constraint = self._whole_output(request, ending, functions, None)
        elif request.schema is None:
            constraint = self._strict_calls(request.tools, ending, functions)
        else:
            try:
                constraint = self._whole_output(request, ending, functions, request.schema)
            except Unenforceable:
                schema = with_patterns(request.schema, partial(self._usable_pattern, _SCHEMA, request.strict))
                if request.strict:  # for a cause other than a pattern, which would have been named above
                    raise
                constraint = self._whole_output(request, ending, functions, schema)
        return BoundedDigits(constraint, self._vocabulary)

    def enforces_all(self, schema: Schema, *, strict: bool) -> bool:
        """Tell whether an answer needs no check afterwards. `for_request` has accepted the schema."""
        if has_large_numbers(schema):
            return False
        if strict:
            return True
        writer = LarkWriter()
        try:
            self._compiled.check(writer.grammar(writer.json(schema, strict=True)), _SCHEMA)
        except Unenforceable:
            return False
        return True

    def for_gbnf(self, gbnf: str) -> Constraint:
        """llguidance is the faster without recursion. With it, it would parse each byte of each token afresh."""
        rules = without_direct_left_recursion(parse_gbnf(gbnf))
        if is_recursive(rules):
            with suppress(LeftRecursion):
                return GbnfConstraint(rules, self._vocabulary)
        items = _USUAL_ITEMS + _ITEMS_FOR_A_TOKEN * len(self._vocabulary.tokens)
        limits = llguidance.LLParserLimits(max_items_in_row=_MOST_PARSES, step_max_items=items)
        return self._guidance.compile(lark_of(rules), "The grammar", limits)

    def constraint(self, lark: str, subject: str = _SCHEMA) -> GrammarConstraint:
        return self._compiled.constraint(lark, subject)

    def _whole_output(
        self, request: ChatRequest, ending: PromptEnding, functions: Sequence[Function], schema: Schema | None
    ) -> Constraint:
        format, writer = ending.format, LarkWriter()
        several = ending.several_calls and request.tools.parallel and not request.tools.only
        calls = writer.calls(format.calls[0], functions, several) if functions else ""
        opener = format.opener_ending(ending.prompt)
        answer = writer.answer(format, opener, ending.may_think, schema, request.strict, calls)
        return self.constraint(writer.grammar(answer))

    def _strict_calls(self, tools: Tools, ending: PromptEnding, functions: Sequence[Function]) -> Constraint:
        """Constrain calls in every spelling that the parser accepts."""
        format, several = ending.format, tools.parallel
        functions = [each if each.get("strict") else _loosened(each) for each in functions]
        calls = {}
        for trigger, syntax in format.by_trigger().items():
            write = partial(LarkWriter.after_trigger, syntax=syntax, several=several, own=syntax is format.calls[0])
            calls[trigger.encode()] = self._calls_grammar(write, functions)
        bare = None
        if format.bare_calls:
            python = next((syntax for syntax in format.calls if syntax.arguments == "python"), None)
            grammar = self._calls_grammar(partial(LarkWriter.bare_calls, python=python, several=several), functions)
            bare = BareCalls(grammar, bare_starts((each["name"] for each in functions), python=bool(python)))
        return StrictCalls(calls, bare, ReasoningTracker(format, ending.prompt), self._vocabulary)

    def _calls_grammar(self, write: Callable[..., str], functions: Sequence[Function]) -> GrammarConstraint:
        """Loosen the schemas if this spelling cannot express them. A strict call is checked afterwards."""
        writer = LarkWriter()
        try:
            return self.constraint(writer.grammar(write(writer, functions=functions)))
        except _BAD_SCHEMA:
            writer, loose = LarkWriter(), [_loosened(each) for each in functions]
            return self.constraint(writer.grammar(write(writer, functions=loose)))

    def _enforceable(self, function: Function, format: Format) -> Function:
        """Try a function's schema alone, so that an error can name it. Unless it is strict, less is enforced."""
        subject, writer = f"The schema of the function {function['name']!r}", LarkWriter()
        try:
            check_limits(function.get("parameters"), subject)
            self._compiled.check(writer.grammar(writer.calls(format.calls[0], [function], False)), subject)
        except _BAD_SCHEMA as error:
            if not function.get("strict"):
                loose = _loosened(function)
                check_limits(loose["parameters"], subject)
                return loose
            if isinstance(error, Unenforceable):  # if a pattern is the cause, this names it
                with_patterns(function.get("parameters") or {}, partial(self._usable_pattern, subject, True))
            if isinstance(error, EchodraftError):
                raise
            raise EchodraftError(f"{subject} is not valid.") from None
        return function

    def _usable_pattern(self, subject: str, strict: bool, pattern: str, place: str) -> str | None:
        """Return the pattern if it can be enforced, or else a wider one that can, or None."""
        fault = self._fault_of(pattern)
        if not fault:
            return pattern
        try:
            regex.compile(pattern)
        except (regex.error, RecursionError) as error:
            raise EchodraftError(f"{subject} has no valid regular expression at {place:.200}: {error}.") from None
        if strict:
            raise EchodraftError(
                f"{subject} cannot be enforced at {place:.200}: {fault}. Simplify that pattern, or turn strict off."
            )
        wider = without_lookarounds(pattern)
        return None if self._fault_of(wider) else wider

    def _fault_of(self, pattern: str) -> str:
        writer = LarkWriter()
        try:
            self._compiled.check(
                writer.grammar(writer.json({"type": "string", "pattern": pattern}, strict=True)), _SCHEMA
            )
        except Unenforceable as error:
            return error.reason
        return ""


def _loosened(function: Function) -> Function:
    """Keep the names and the types of the arguments, and nothing that goes deeper."""
    root = function.get("parameters") or {}
    properties = {}
    for key, shape in properties_of(root).items():
        types = types_of(shape, root) & TYPES
        properties[key] = {"type": sorted(types)} if types else {}
    required = [key for key in properties if isinstance(root.get("required"), list) and key in root["required"]]
    return {"name": function["name"], "parameters": {"properties": properties, "required": required}}
