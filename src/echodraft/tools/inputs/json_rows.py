"""Streaming the rows of a JSONL file, with their numbers as they are written."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from echodraft.util.errors import EchodraftError
from echodraft.util.reading import read_lines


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


def json_rows(path: Path, encoding: str) -> Iterator[JsonRow]:
    for line, raw in enumerate(read_lines(path, encoding), 1):
        text = raw.strip().lstrip("\ufeff")  # files that were joined have a mark at each start
        if not text:
            continue
        try:
            yield JsonRow(line, text, parse_object(text))
        except EchodraftError as error:
            yield JsonRow(line, text, {}, str(error))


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
