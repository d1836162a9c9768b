"""Reading prompts from CSV, as spreadsheets save it."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from echodraft.errors import EchodraftError

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20  # the most that may stand above the header
_TEXT_COLUMNS = ("workload", "prediction", "output")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def find_header(text: str) -> tuple[str, int] | None:
    """Return the separator, and the number of rows above the one that names a `prompt` column."""
    declared = re.match(r'"?sep=(.)', text)  # Excel's way to say so
    for separator in declared[1] if declared else _SEPARATORS:
        with suppress(csv.Error):
            for above, cells in enumerate(islice(_reader(text, separator), _TITLE_ROWS)):
                if "prompt" in map(_column_name, cells):
                    return separator, above
    return None


def table_rows(text: str, name: str, settings: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its line, in the form of a row of JSONL. Its prompt is a user's message."""
    if not (header := find_header(text)):
        raise EchodraftError(
            f"{name} is a table with no column named prompt. Give that name to the column of prompts, or rename the "
            "file to .txt to use all of it as one prompt."
        )
    separator, above = header
    reader, line = _reader(text, separator), 1
    try:
        columns = [_column_name(cell) for cell in next(islice(reader, above, None))]
        if twice := [column for column in ("prompt", *_TEXT_COLUMNS, *settings) if columns.count(column) > 1]:
            raise csv.Error(f"two columns are named {twice[0]}")
        line = reader.line_num + 1
        for cells in reader:
            if len(columns) == 1:  # a spreadsheet that separates by semicolons does not quote commas
                cells = [separator.join(cells)]
            if "".join(cells[len(columns) :]).strip():
                raise csv.Error(f"it has more cells than the header, so put text with {separator!r} in quotes")
            if row := {column: cell for column, cell in zip(columns, cells, strict=False) if cell.strip()}:
                yield line, _typed(row, settings)
            line = reader.line_num + 1
    except csv.Error as error:
        raise EchodraftError(f"{name}, line {line}: not valid CSV ({error}).") from None


def _reader(text: str, separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _typed(cells: dict[str, str], settings: Collection[str]) -> dict[str, Any]:
    row = {column: _value(column, cell) if column in settings else cell for column, cell in cells.items()}
    if "prompt" not in row:
        raise csv.Error("its prompt is empty")
    return {"messages": [{"role": "user", "content": row.pop("prompt")}], **row}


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
