"""A CSV or JSONL table, and the template that makes a prompt of each of its rows."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from echodraft.batch.json_rows import json_rows
from echodraft.errors import EchodraftError
from echodraft.files import file_encoding, read_lines
from echodraft.progress import logger
from echodraft.tables import HEAD_LINES, column_key, find_header, records

_BRACES = re.compile(r"\{([^{}]+)\}")
_MOST_COLUMNS = 16_384  # as in Excel


class Row(NamedTuple):
    line: int
    cells: list[tuple[str, Any]]  # with their columns
    prompt: str
    fault: str


class Table:
    """It reads the file once as it is made, so that a file which cannot be used is refused before any work."""

    def __init__(self, path: Path, template: str) -> None:
        self.path, self.encoding, self._template = path, file_encoding(path), template
        names, head = _BRACES.findall(template), list(islice(read_lines(path, self.encoding), HEAD_LINES))
        if not (start := "".join(head).lstrip()) or "\0" in start:
            raise EchodraftError(f"{path} is {'not text. Save it as CSV' if start else 'empty'}.")
        if re.match(r"\[\s*\{", start):
            raise EchodraftError(f"{path} is one JSON array. Give JSONL, which has one object a line.")
        keys, is_json = set(map(column_key, names)), start[0] == "{" or path.suffix.lower() in (".jsonl", ".ndjson")
        self.header = None if is_json else find_header(head, lambda cell: column_key(cell) in keys)
        self.columns = self.header.columns if self.header else self._json_columns() if is_json else []
        self._used = {name: column for name in names if (column := self._column(name)) is not None}
        if not self._used:
            known = f"Its columns are {', '.join(self.columns)}" if is_json else f"It begins {start[:120]!r}"
            raise EchodraftError(f"-p names no column of {path}. Put one in braces, as in {{text}}. {known:.300}.")
        if unknown := [name for name in names if name not in self._used and re.fullmatch(r"\w[\w -]*", name)]:
            logger.warning(f"{path} has no column {unknown[0]!r}, so {{{unknown[0]}}} stays in the prompt as text.")
        self.count = sum(1 for _ in self.rows())
        if not self.count:
            raise EchodraftError(f"{path} has no rows.")

    def rows(self) -> Iterator[Row]:
        if self.header:
            for line, cells, fault in records(read_lines(self.path, self.encoding), self.header, str(self.path)):
                yield self._row(line, list(zip(self.columns, cells, strict=True)), fault)
        else:
            yield from (
                self._row(line, [*fields.items()], fault) for line, fields, fault in json_rows(self.path, self.encoding)
            )

    def _row(self, line: int, cells: list[tuple[str, Any]], fault: str) -> Row:
        values = dict(cells)
        texts = {name: cell_text(values.get(column)) for name, column in self._used.items()}
        if missing := [column for column in self._used.values() if column not in values]:
            fault = fault or f"it has no {missing[0]!r}"
        elif not "".join(texts.values()).strip():
            fault = fault or f"its {' and '.join(map(repr, self._used.values()))} is empty"
        return Row(line, cells, _BRACES.sub(lambda found: texts.get(found[1], found[0]), self._template), fault)

    def _column(self, name: str) -> str | None:
        """A name need not have its column's case or spacing, unless two columns differ only in that."""
        matches = [each for each in self.columns if each == name]
        matches = matches or [each for each in self.columns if column_key(each) == column_key(name)]
        if len(matches) > 1:
            raise EchodraftError(f"{self.path} has two columns named {name!r}. Rename one.")
        return matches[0] if matches else None

    def _json_columns(self) -> list[str]:
        columns: dict[str, None] = {}
        for row in json_rows(self.path, self.encoding):
            columns |= dict.fromkeys(row.fields)
            if len(columns) > _MOST_COLUMNS:
                raise EchodraftError(f"The rows of {self.path} have more than {_MOST_COLUMNS:,} different fields.")
        return list(columns)


def cell_text(value: Any) -> str:
    """A gap is null, or NaN where the rows come from pandas."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
