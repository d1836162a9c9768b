"""Widening the parts of a JSON schema that llguidance refuses or gets wrong. The answer is then checked."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from echodraft.chat.prompt_limits import values_in
from echodraft.chat.schemas import Schema, choices_of, type_of

_LARGEST_EXACT = 2**53  # llguidance holds a schema's numbers as doubles
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_DATA = ("const", "enum", "default", "examples")  # keywords whose values are no schemas
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_REGEX_PART = re.compile(r"\\k<\w+>|\(\?P=\w+\)|\\[1-9][0-9]*|\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\k<|\(\?P=|\\[1-9]")

# Is given a part of a schema, which it may change, and that part's place, such as properties.name.
_Change = Callable[[dict[str, Any], tuple[str, ...]], None]


def has_large_numbers(value: object) -> bool:
    return any(isinstance(each, int | float) and abs(each) > _LARGEST_EXACT for each in values_in(value))


def without_large_numbers(schema: Schema) -> Schema:
    """llguidance would round such a constant, and would cut a number short under such a bound."""

    def widen(part: dict[str, Any], place: tuple[str, ...]) -> None:
        for bound in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
            if has_large_numbers(part.get(bound)):
                del part[bound]
        choices = choices_of(part)
        if choices and has_large_numbers(choices):
            part.pop("const", None)
            part.pop("enum", None)
            part.setdefault("type", sorted({type_of(each) for each in choices}))

    return _changed(schema, widen) if has_large_numbers(schema) else schema


def with_patterns(schema: Schema, replacement: Callable[[str, str], str | None]) -> Schema:
    """`replacement` is given each pattern and its place, and returns a pattern that is as wide or wider, or None."""

    def replace(part: dict[str, Any], place: tuple[str, ...]) -> None:
        if isinstance(part.get("pattern"), str):
            wider = replacement(part.pop("pattern"), ".".join([*place, "pattern"]))
            if wider is not None:
                part["pattern"] = wider
        keys, where = part.get("patternProperties"), ".".join([*place, "patternProperties"])
        if not isinstance(keys, Mapping):
            return
        # A wider pattern for keys would apply its schema to more of them, so all keys are left free instead. The same
        # goes for several patterns, which llguidance refuses if one key could match two.
        if any(replacement(pattern, where) != pattern for pattern in keys) or len(keys) > 1:
            del part["patternProperties"]
            part.pop("additionalProperties", None)

    return _changed(schema, replace)


def without_lookarounds(pattern: str) -> str:
    """Return a pattern that matches all that this one does, and has no lookaround, word boundary or backreference."""
    kept, depth = [], 0  # of brackets, within a lookaround
    for part in _REGEX_PART.findall(pattern):
        if depth:
            if part == "(" or part in _LOOKAROUNDS:
                depth += 1
            elif part == ")":
                depth -= 1
        elif part in _LOOKAROUNDS:
            depth = 1
            kept.append("(?:)")  # a quantifier may follow
        elif _BACKREFERENCE.match(part):
            kept.append("(?s:.*)")
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)


def _changed(schema: Schema, change: _Change, place: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return a copy, in which each part has been through `change`."""

    def changed(value: object, *steps: str) -> object:
        if isinstance(value, list):
            return [changed(each, *steps, str(index)) for index, each in enumerate(value)]
        return _changed(value, change, (*place, *steps)) if isinstance(value, Mapping) else value

    part = dict(schema)
    change(part, place)
    for keyword, value in part.items():
        if keyword in _BY_NAME and isinstance(value, Mapping):
            part[keyword] = {name: changed(each, keyword, str(name)) for name, each in value.items()}
        elif keyword not in _DATA:
            part[keyword] = changed(value, str(keyword))
    return part
