"""Reading rows of JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from echodraft.util.errors import EchodraftError

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class JsonText:
    """A value other than a string or null. It stays text, since a float would round a number or overflow."""

    text: str


Value = str | JsonText | None


class JsonRow(NamedTuple):
    line: int
    text: str  # the whole line
    fields: dict[str, Value]
    fault: str = ""


class _Members(list[tuple[str, Any]]):
    """An object's members in order, with any that repeat a name."""


def json_rows(lines: Iterable[str]) -> Iterator[JsonRow]:
    """Stream JSONL, with its numbers as they are written."""
    for line, raw in enumerate(lines, 1):
        text = raw.strip().lstrip("\ufeff")  # files that were joined have a mark at each start
        if not text:
            continue
        try:
            yield JsonRow(line, text, parse_object(text))
        except EchodraftError as error:
            yield JsonRow(line, text, {}, str(error))


def json_values(text: str, name: str) -> Iterator[tuple[int, object]]:
    """Yield each value with its line, whether they stand one a line, indented, or in one array."""
    decoder = json.JSONDecoder()
    array_start = re.match(r"\s*\[", text)
    position = array_start.end() if array_start else 0
    line = 1
    counted_to = 0
    while True:
        if gap := _BETWEEN_VALUES.match(text, position):
            position = gap.end()
        if position == len(text):
            break
        line += text.count("\n", counted_to, position)
        counted_to = position
        if array_start and text[position] == "]" and not text[position + 1 :].strip():
            return
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deeply nested, or a number is too long")
            raise EchodraftError(f"{name}, line {line}: not valid JSON ({cause}).") from None
        yield line, value
    if array_start:
        raise EchodraftError(f"{name} is cut off: its array is never closed.")


def parse_object(text: str) -> dict[str, Value]:
    try:
        members = _load(text)
        if not isinstance(members, _Members):
            raise EchodraftError("not a JSON object")
        fields: dict[str, Value] = {}
        for name, value in members:
            if name in fields:
                raise EchodraftError(f"an object with two fields named {name!r}")
            fields[name] = _value(value)
    except RecursionError:
        raise EchodraftError("nested too deeply") from None
    return fields


def parse_value(text: str) -> Value:
    try:
        return _value(_load(text))
    except RecursionError:
        raise EchodraftError("nested too deeply") from None


def to_json(value: Any) -> str:
    """Write what this module has read, or any plain value."""
    if isinstance(value, JsonText):
        return value.text
    if isinstance(value, _Members):
        return "{" + ", ".join(f"{to_json(name)}: {to_json(each)}" for name, each in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(to_json(each) for each in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def cell_text(value: Value) -> str:
    """A gap is null, or NaN where the rows come from pandas."""
    if value is None or value == JsonText("NaN"):
        return ""
    return value if isinstance(value, str) else value.text


def _load(text: str) -> Any:
    try:
        return json.loads(
            text, object_pairs_hook=_Members, parse_float=JsonText, parse_int=JsonText, parse_constant=JsonText
        )
    except json.JSONDecodeError as error:
        raise EchodraftError(f"not valid JSON ({error.msg})") from None


def _value(loaded: Any) -> Value:
    if loaded is None or isinstance(loaded, str):
        return loaded
    return JsonText(to_json(loaded))
