"""Reading prompts from CSV, as spreadsheets save it."""

import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from echodraft.tools.inputs.csv_rows import HEAD_LINES, Header, column_key, find_header, records
from echodraft.util.errors import EchodraftError

_TEXT_COLUMNS = ("workload", "prediction", "output")


def prompt_header(text: str) -> Header | None:
    return find_header(_lines(text)[:HEAD_LINES], lambda cell: column_key(cell) == "prompt")


def table_rows(text: str, name: str, settings: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its line, in the form of a row of JSONL. Its prompt is a user's message."""
    if not (header := prompt_header(text)):
        raise EchodraftError(
            f"{name} is a table with no column named prompt. Give that name to the column of prompts, make them of "
            "its columns with bench -p, or rename the file to .txt to use all of it as one prompt."
        )
    columns = list(map(column_key, header.columns))
    if twice := [column for column in ("prompt", *_TEXT_COLUMNS, *settings) if columns.count(column) > 1]:
        raise EchodraftError(f"{name}: two columns are named {twice[0]}.")
    for line, cells, fault in records(_lines(text), header, name):
        row = {
            key: _value(key, cell) if key in settings else cell
            for key, cell in zip(columns, cells, strict=True)
            if cell.strip()
        }
        if fault or "prompt" not in row:
            raise EchodraftError(f"{name}, line {line}: {fault or 'its prompt is empty'}.")
        yield line, {"messages": [{"role": "user", "content": row.pop("prompt")}], **row}


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline=None).readlines()


def _value(column: str, cell: str) -> Any:
    """Read a setting as JSON, or else as text. A limit of 1,200 or 1.000 is ambiguous, so it stays text."""
    if column == "stop" and not cell.startswith('["'):
        return cell
    plain = cell.strip()
    if column.endswith("tokens") and re.fullmatch(r"\d{1,3}\.\d{3}", plain):
        return plain
    plain = plain.lower() if plain.isalpha() else re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", plain)
    try:
        return json.loads(plain)
    except (ValueError, RecursionError):
        return cell.strip()
