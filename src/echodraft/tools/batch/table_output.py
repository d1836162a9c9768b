"""Writing a table's rows as CSV or JSONL, each with the cells that it came with and then the new ones."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

from echodraft.tools.inputs.json_rows import Value, cell_text, to_json
from echodraft.tools.inputs.prompt_table import PromptRow, PromptTable
from echodraft.tools.inputs.row_file import JSONL_SUFFIXES
from echodraft.util.progress import logger

_FORMULA_START = re.compile(r"\s*[-+=@]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*%?")
_COMPUTATION = re.compile(
    r"""
    ^\s*=
    | ^\s*[-+][\w$.]+[+*/^&]    # arithmetic, as in -2+3
    | [^\W\d][\d.]*\s*\(        # a call, as in @SUM(A1)
    | \|[^|]*!                  # a link to a program, as in +cmd|' /C calc'!A0
    """,
    re.VERBOSE,
)


class TableWriter:
    def __init__(self, table: PromptTable, new_columns: Sequence[str], output: Path) -> None:
        self._table = table
        self._separator = _separator_for(output, table)  # None for JSONL
        self.new_columns = unique_names([*table.columns, *new_columns])[len(table.columns) :]
        for wanted, given in zip(new_columns, self.new_columns, strict=True):
            if given != wanted:
                logger.info(f"A new column is named {given}, since {wanted} is taken.")

    def opening(self) -> bytes:
        if not self._separator:
            return b""
        header = self._csv(self._table.columns, self.new_columns)
        # Excel needs the mark to know UTF-8, and some programs trip over it. So plain UTF-8 stays without one.
        return header if self._table.encoding in ("utf-8", "ascii") else codecs.BOM_UTF8 + header

    def row(self, row: PromptRow, new_cells: Sequence[Value]) -> bytes:
        if not self._separator:
            return self._jsonl(row, new_cells)
        return self._csv(self._table.values_of(row), new_cells)

    def start_of(self, row: PromptRow) -> bytes:
        """Return what `row` writes before the new cells."""
        gaps = [None] * len(self.new_columns)
        return self.row(row, gaps).removesuffix(self._ending(gaps)) + (self._separator or "").encode()

    def read_rows(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Split what was written into rows. Each comes with whether its last cell is empty."""
        ending = self._ending([None])
        pending: list[bytes] = []
        quotes = 0
        for line in lines:
            pending.append(line)
            quotes += line.count(b'"')
            if not self._separator or quotes % 2 == 0:
                yield b"".join(pending), line.endswith(ending)
                pending, quotes = [], 0

    def _ending(self, gaps: Sequence[None]) -> bytes:
        """Return how a row ends whose last cells are empty."""
        if self._separator:
            return f"{self._separator * len(gaps)}\r\n".encode()
        return f"{_members(self.new_columns[-len(gaps) :], gaps)}}}\n".encode(errors="backslashreplace")

    def _jsonl(self, row: PromptRow, new_cells: Sequence[Value]) -> bytes:
        if row.json_object:
            own = row.json_object[1:-1]
        else:
            own = _members(unique_names(column for column, _ in row.cells), [value for _, value in row.cells])
        new = _members(self.new_columns, new_cells)
        members = f"{own}, {new}" if own.strip() else new
        return f"{{{members}}}\n".encode(errors="backslashreplace")

    def _csv(self, own_cells: Iterable[Value], new_cells: Iterable[Value]) -> bytes:
        """A spreadsheet would run a cell that looks like a formula. An apostrophe makes it text.

        The input's own cells get one only if they would compute something, so that phone numbers, @names and
        bullets pass through unchanged.
        """
        cells = []
        for text in map(cell_text, own_cells):
            computes = _starts_like_formula(text) and _COMPUTATION.search(text)
            cells.append(f"'{text}" if computes else text)
        for text in map(cell_text, new_cells):
            cells.append(f"'{text}" if _starts_like_formula(text) else text)
        line = io.StringIO()
        csv.writer(line, delimiter=self._separator or ",").writerow(cells)
        return line.getvalue().encode(errors="backslashreplace")


def _separator_for(output: Path, table: PromptTable) -> str | None:
    suffix = output.suffix.lower()
    own = table.header.separator if table.header else None
    if suffix in JSONL_SUFFIXES:
        return None
    if suffix == ".tsv":
        return "\t"
    if suffix == ".csv" and own in (None, "\t"):
        return ","
    return own


def _starts_like_formula(text: str) -> bool:
    return bool(_FORMULA_START.match(text)) and not _NUMBER.fullmatch(text)


def _members(names: Sequence[str], values: Sequence[Value]) -> str:
    return ", ".join(f"{to_json(name)}: {to_json(value)}" for name, value in zip(names, values, strict=True))


def unique_names(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}_{number}" for number in count(2))
        free = name
        while free in taken:
            free = next(numbered)
        taken[free] = None
    return list(taken)
