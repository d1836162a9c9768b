"""Reading tables whose cells have types: Excel workbooks and Parquet files."""

import datetime
import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from echodraft.tools.inputs.csv_rows import TITLE_ROWS
from echodraft.tools.inputs.json_rows import JsonText, Value
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import storable_text
from echodraft.util.progress import warn_once

PARQUET_BATCH = 1024  # rows


class TypedCell(NamedTuple):
    value: object
    number_format: str = "General"  # Excel's


class TypedRow(NamedTuple):
    number: int  # as a user would count it
    cells: list[TypedCell]  # one for each column


class TypedTable(Protocol):
    columns: list[str]

    def rows(self) -> Iterator[TypedRow]: ...


def open_typed(path: Path, is_wanted: Callable[[str], bool]) -> TypedTable | None:
    """Return None for any other kind of file. A workbook's header is the row that names the most wanted columns."""
    if not path.is_file():
        return None
    with _reading(path, "a table"), path.open("rb") as file:
        start = file.read(5)
    if start.startswith(b"PK\x03\x04"):
        return Sheet(path, is_wanted)
    return ParquetTable(path) if start == b"PAR1\x15" or path.suffix.lower() == ".parquet" else None


def as_value(value: object) -> Value:
    """Spell a cell as JSON or CSV would have it."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, Decimal):
        return JsonText(f"{value:f}")
    if isinstance(value, int | float | list | dict):
        return JsonText(json.dumps(value, ensure_ascii=False, default=_as_text))
    return _as_text(value)


def _as_text(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self.schema = file.schema_arrow
        self.columns: list[str] = self.schema.names

    def batches(self) -> Iterator[Any]:
        with self._opened() as file:
            yield from file.iter_batches(PARQUET_BATCH)

    def rows(self) -> Iterator[TypedRow]:
        number = 0
        for batch in self.batches():
            with _reading(self._path, "Parquet"):
                columns = list(map(_python_values, batch.columns))
            for values in zip(*columns, strict=True):
                number += 1
                yield TypedRow(number, list(map(TypedCell, values)))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow.parquet

        with _reading(self._path, "Parquet"), self._path.open("rb") as file:
            yield pyarrow.parquet.ParquetFile(file)


def _python_values(column: Any) -> list[object]:
    try:
        return list(column.to_pylist())
    except ValueError:  # Python's times have no nanoseconds
        return list(column.cast("string").to_pylist())


class Sheet:
    """The one sheet of a workbook that has the wanted columns. A formula counts as the value that it last had."""

    def __init__(self, path: Path, is_wanted: Callable[[str], bool]) -> None:
        self._path = path
        with self._opened(formulas=False) as workbook:
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            headers = {sheet.title: _header_of(sheet, is_wanted) for sheet in sheets}
        most = max((header.wanted for header in headers.values()), default=0)
        if not most:
            raise EchodraftError(f"-p names no column of {path}. Put a column in single braces, as in {{text}}.")
        titles = [title for title, header in headers.items() if header.wanted == most]
        if len(titles) > 1:
            raise EchodraftError(f"The sheets {' and '.join(titles):.200} of {path} all fit -p. Save one by itself.")
        self.title, self._header = titles[0], headers[titles[0]]
        if len(sheets) > 1:
            warn_once(f"Of the sheets of {storable_text(path)}, only {self.title} is read and copied.")
        self.columns = self._header.names
        width = max((len(row.cells) for row in self.rows()), default=0)
        self.columns += [""] * (width - len(self.columns))  # notes beside the table are kept too

    def rows(self) -> Iterator[TypedRow]:
        with self._opened(formulas=False) as computed, self._opened(formulas=True) as written:
            rows = enumerate(zip(_rows_of(computed[self.title]), _rows_of(written[self.title]), strict=True), 1)
            for number, (results, sources) in islice(rows, self._header.row, None):
                cells = [self._cell(result, source) for result, source in zip(results, sources, strict=True)]
                while cells and cells[-1].value is None:
                    cells.pop()
                if any(cell.value is not None and str(cell.value).strip() for cell in cells):
                    yield TypedRow(number, cells + [TypedCell(None)] * (len(self.columns) - len(cells)))

    def _cell(self, result: Any, source: Any) -> TypedCell:
        from openpyxl.utils.escape import unescape

        value = result.value
        if value is None and source.data_type == "f" and result.data_type != "str":
            raise EchodraftError(
                f"The formula in {source.coordinate} of {self._path} has never been computed. Open the file in a "
                "spreadsheet, and save it."
            )
        if isinstance(value, datetime.datetime) and value.time() == datetime.time.min:
            value = value.date()  # Excel has no other way to hold one
        return TypedCell(unescape(value) if isinstance(value, str) else value, result.number_format or "General")

    @contextmanager
    def _opened(self, *, formulas: bool) -> Iterator[Any]:
        import openpyxl

        with _reading(self._path, "an Excel workbook (.xlsx)"), self._path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which are not copied
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=not formulas)) as workbook:
                yield workbook


class _Header(NamedTuple):
    wanted: int
    names: list[str]
    row: int


def _header_of(sheet: Any, is_wanted: Callable[[str], bool]) -> _Header:
    """A title may name a wanted column too, but has fewer cells."""
    headers = [_Header(0, [], 0)]
    for number, row in enumerate(islice(_rows_of(sheet), TITLE_ROWS), 1):
        names = ["" if cell.value is None else str(cell.value) for cell in row]
        while names and not names[-1]:
            names.pop()
        headers.append(_Header(sum(map(is_wanted, names)), names, number))
    return max(headers, key=lambda header: (header.wanted, len(header.names) > 1, -header.row))


def _rows_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state a wrong size, and the rows past it would be lost
    yield from sheet.iter_rows()


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (EchodraftError, MemoryError):
        raise
    except Exception as error:  # a damaged file makes these libraries raise nearly anything
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise EchodraftError(f"Cannot read {path} as {kind}: {cause:.200}") from None
