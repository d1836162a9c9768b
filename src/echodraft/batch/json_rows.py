"""Streaming the rows of a JSONL file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from echodraft.files import read_lines


class JsonRow(NamedTuple):
    line: int
    fields: dict[str, Any]
    fault: str = ""


def json_rows(path: Path, encoding: str) -> Iterator[JsonRow]:
    for line, text in enumerate(read_lines(path, encoding), 1):
        if not (text := text.strip().lstrip("\ufeff")):  # files that were joined have a mark at each start
            continue
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            yield JsonRow(line, {}, f"not valid JSON ({getattr(error, 'msg', 'too deep or too long')})")
        else:
            yield JsonRow(line, value) if isinstance(value, dict) else JsonRow(line, {}, "not a JSON object")
