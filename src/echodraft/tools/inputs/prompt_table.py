"""A table in any format, with a prompt for each of its rows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from echodraft.tools.inputs.csv_rows import CsvHeader, column_key
from echodraft.tools.inputs.json_rows import Value, cell_text
from echodraft.tools.inputs.row_file import RowFile
from echodraft.tools.inputs.row_template import RowTemplate, braced_names, closest_column
from echodraft.tools.inputs.typed_tables import Sheet, TypedCell, as_value, open_typed
from echodraft.util.errors import EchodraftError

_MOST_COLUMNS = 16_384  # as in Excel


class PromptRow(NamedTuple):
    line: int
    cells: list[tuple[str, Value]]  # with their columns
    prompt: str
    fault: str
    json_object: str = ""  # the row as it is written, if the table is JSONL
    unparsed: str = ""  # a line that could not be split into cells
    typed_cells: Sequence[TypedCell] = ()  # the same cells, if the table has types


class PromptTable:
    """It reads the file once as it is made, so that a file which cannot be used is refused before any work."""

    def __init__(self, path: Path, template: str, encoding: str | None = None) -> None:
        self.path = path
        keys = set(map(column_key, braced_names(template)))
        self.typed = open_typed(path, lambda cell: column_key(cell) in keys)
        self._file = RowFile(path) if self.typed else RowFile.streamed(path, encoding)
        self.encoding = "utf-8-sig" if isinstance(self.typed, Sheet) else self._file.encoding  # as Excel would save it
        self.header = None if self.typed else self._find_header(template, keys)  # of CSV
        grid = self.typed or self.header
        self._is_grid = grid is not None  # whether every row has a cell for each column, in their order
        self.columns: list[str] = grid.columns if grid else self._json_columns()
        self._template = RowTemplate(template, self.columns)
        self._used = {name: self._column(name) for name in self._template.placeholders}
        if not self._used:
            raise self._no_column_named(f"Its columns are {', '.join(self.columns)}")
        self.count = sum(1 for _ in self.rows())
        if not self.count:
            raise EchodraftError(f"{path} has no rows.")

    def rows(self) -> Iterator[PromptRow]:
        if self.typed:
            for number, typed_cells in self.typed.rows():
                values = [as_value(cell.value) for cell in typed_cells]
                yield self._row(number, list(zip(self.columns, values, strict=True)), "")._replace(
                    typed_cells=typed_cells
                )
            return
        if self.header:
            for line, cells, fault in self._file.csv_rows(self.header):
                yield self._row(line, list(zip(self.columns, cells, strict=True)), fault)
            return
        for line, text, fields, fault in self._file.json_rows():
            if fault:
                yield PromptRow(line, [], "", fault, unparsed=text)
            else:
                yield self._row(line, list(fields.items()), "")._replace(json_object=text)

    def values_of(self, row: PromptRow) -> list[Value]:
        """Return one for each column."""
        if self._is_grid:
            return [value for _, value in row.cells]
        fields = dict(row.cells)
        return [fields.get(column) for column in self.columns]

    def _find_header(self, template: str, keys: set[str]) -> CsvHeader | None:
        start = self._file.start
        if not start:
            raise EchodraftError(f"{self.path} is empty.")
        if "\0" in start:
            raise EchodraftError(f"{self.path} is not text. Save it as CSV.")
        if self._file.holds_json or start.startswith("{"):
            return None
        header = self._file.csv_header(lambda cell: column_key(cell) in keys)
        if not header:
            wanted = ", ".join(f"{{{name}}}" for name in braced_names(template)) or "no placeholder"
            raise self._no_column_named(f"It has {wanted:.100}, and the file begins {start[:120]!r}")
        return header

    def _row(self, line: int, cells: list[tuple[str, Value]], fault: str) -> PromptRow:
        values = dict(cells)
        texts = {name: cell_text(values.get(column)) for name, column in self._used.items()}
        if self._is_grid:  # the answer must not depend on the system that saved the file
            texts = {name: re.sub(r"\r\n?", "\n", text) for name, text in texts.items()}
        missing = [column for column in self._used.values() if column not in values]
        if missing:
            fault = fault or f"it has no {missing[0]!r}"
        elif not "".join(texts.values()).strip():
            fault = fault or f"its {' and '.join(map(repr, self._used.values()))} is empty"
        return PromptRow(line, cells, self._template.fill(texts), fault)

    def _column(self, name: str) -> str:
        """A name need not have its column's case or spacing, unless two columns differ only in that."""
        matches = [each for each in self.columns if each == name]
        matches = matches or [each for each in self.columns if column_key(each) == column_key(name)]
        if len(matches) > 1:
            raise EchodraftError(f"{self.path} has two columns named {name!r}. Rename one.")
        if not matches:
            closest = closest_column(name, self.columns)
            hint = f"Did you mean {closest!r}?" if closest else f"Its columns are {', '.join(self.columns):.300}."
            raise EchodraftError(
                f"-p has {{{name}}}, but {self.path} has no column {name!r}. {hint} "
                f"If it is meant as text, double the braces: {{{{{name}}}}}."
            )
        return matches[0]

    def _no_column_named(self, known: str) -> EchodraftError:
        return EchodraftError(
            f"-p names no column of {self.path}. {known:.300}. Put a column in single braces, as in {{text}}."
        )

    def _json_columns(self) -> list[str]:
        columns: dict[str, None] = {}
        first_fault = ""
        for row in self._file.json_rows():
            columns |= dict.fromkeys(row.fields)
            if row.fault and not first_fault:
                first_fault = f"line {row.line} is {row.fault}"
            if len(columns) > _MOST_COLUMNS:
                raise EchodraftError(f"The rows of {self.path} have more than {_MOST_COLUMNS:,} different fields.")
        if first_fault and not columns:
            raise EchodraftError(f"{self.path} is not JSONL, which has one object a line: {first_fault}.")
        return list(columns)
