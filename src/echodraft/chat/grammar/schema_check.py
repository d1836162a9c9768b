"""Checking a finished answer or call against its schema, which may have keywords that no grammar can enforce."""

import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from time import thread_time
from typing import Any

import jsonschema
import referencing
import regex
from jsonschema import ValidationError

from echodraft.chat.events import ToolCall
from echodraft.chat.prompt_limits import values_in
from echodraft.chat.schemas import Schema
from echodraft.util.errors import EchodraftError

# The schema is the client's, and this runs between two passes. Patterns and alternatives can take exponential time.
_SECONDS = 2.0
_Errors = Iterator[ValidationError]


def check_answer(text: str, schema: Schema) -> None:
    try:
        error = _first_error(text, schema)
    except Exception as cause:  # jsonschema raises many kinds for a schema that is not valid
        raise EchodraftError(
            f"The answer could not be checked against the JSON schema: {cause!s:.200}.", param="response_format"
        ) from None
    if error:
        raise EchodraftError(
            f"The answer breaks the keyword {error.validator!r} of the JSON schema at {error.json_path:.200}. That "
            "keyword cannot be enforced while the model writes. Ask for it in the prompt too, or take it out.",
            param="response_format",
        )


def check_strict_call(call: ToolCall, schema: Schema) -> None:
    """A grammar has constrained the call, unless it was recognised as a call too late for that."""
    try:
        error = _first_error(call.arguments, schema)
    except Exception:  # llguidance takes some schemas that jsonschema refuses, and has then enforced them
        return
    if error:
        raise EchodraftError(
            f"The model's call of {call.name!r} breaks the keyword {error.validator!r} of that strict function's "
            f'schema at {error.json_path:.200}. Ask again, or with tool_choice "required".',
            param="tools",
        )


def _first_error(text: str, schema: Schema) -> ValidationError | None:
    keys = {each for each in values_in(schema) if isinstance(each, str)}
    if {"unevaluatedProperties", "patternProperties"} <= keys:  # jsonschema would match those with no time limit
        raise ValueError("unevaluatedProperties cannot go with patternProperties")
    # An empty registry keeps jsonschema from fetching what a $ref names.
    validator = _Keywords().validator_for(schema)(schema, registry=referencing.Registry())
    return next(validator.iter_errors(json.loads(text)), None)


class _Keywords:
    """jsonschema's keywords under one time limit, with decimal arithmetic for multipleOf."""

    def __init__(self) -> None:
        self._deadline = thread_time() + _SECONDS

    def validator_for(self, schema: Schema) -> Any:
        base = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        keywords: dict[str, Any] = dict(base.VALIDATORS) | {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": _multiple_of,
        }
        return jsonschema.validators.extend(base, {name: partial(self._timed, each) for name, each in keywords.items()})

    def _time_left(self) -> float:
        left = self._deadline - thread_time()
        if left <= 0:
            raise TimeoutError(f"it takes more than {_SECONDS:g} seconds")
        return left

    def _timed(self, keyword: Callable[..., _Errors], *arguments: Any) -> _Errors:
        self._time_left()
        return keyword(*arguments)

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=self._time_left()))

    def _pattern(self, validator: Any, pattern: str, value: object, schema: Schema) -> _Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError("no match")

    def _pattern_properties(self, validator: Any, shapes: Schema, value: object, schema: Schema) -> _Errors:
        if not isinstance(value, dict):
            return
        for key, item in value.items():
            for pattern in shapes:
                if self._matches(pattern, key):
                    yield from validator.descend(item, shapes[pattern], path=key)

    def _additional_properties(self, validator: Any, shape: object, value: object, schema: Schema) -> _Errors:
        named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        if not isinstance(value, dict):
            return
        for key, item in value.items():
            if key in named or any(self._matches(pattern, key) for pattern in patterns):
                continue
            if shape is False:
                yield ValidationError("no such key")
            else:
                yield from validator.descend(item, shape, path=key)


def _multiple_of(validator: Any, divisor: float, value: object, schema: Schema) -> _Errors:
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError("no multiple")
