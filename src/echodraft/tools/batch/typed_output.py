"""Writing a table as an Excel workbook or a Parquet file.

Neither can be added to row by row. So a run writes JSONL beside the output, and the output is then made from its new
cells and the input's own.
"""

import datetime
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from echodraft.tools.batch.table_output import unique_names
from echodraft.tools.inputs.json_rows import JsonText, Value, cell_text, parse_object
from echodraft.tools.inputs.prompt_table import PromptRow, PromptTable
from echodraft.tools.inputs.typed_tables import PARQUET_BATCH, ParquetTable, TypedCell, as_value
from echodraft.util.errors import EchodraftError

TYPED_SUFFIXES = (".xlsx", ".parquet")
# Excel's limits.
_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS, _MOST_DIGITS = 1_048_576, 16_384, 32_767, 15
# XML cannot hold these, and Excel spells them _x0001_. Text that looks like that has its underscore spelt so.
_ESCAPED_IN_EXCEL = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def rows_file_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.jsonl")


class TypedOutput:
    """It refuses, as it is made, a table that the format cannot hold."""

    def __init__(self, output: Path, table: PromptTable, new_columns: Sequence[str]) -> None:
        self._table, self._new_columns, self._rows_file = table, new_columns, rows_file_of(output)
        self._columns = [*table.columns, *new_columns]
        self._is_workbook = output.suffix.lower() == ".xlsx"
        if self._is_workbook:
            self._check_fits_excel()

    def write(self, path: Path) -> None:
        if self._is_workbook:
            self._write_workbook(path)
        else:
            self._write_parquet(path)

    def _check_fits_excel(self) -> None:
        table, way_out = self._table, "Write .parquet, .csv or .jsonl."
        if table.count >= _MOST_ROWS or len(self._columns) > _MOST_COLUMNS:
            raise EchodraftError(f"Excel holds {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,} columns at most. {way_out}")
        for row in table.rows():
            if any(len(_escaped(cell_text(value))) > _MOST_CHARACTERS for _, value in row.cells):
                cause = f"a cell has more than Excel's {_MOST_CHARACTERS:,} characters"
                raise EchodraftError(f"{table.path}, line {row.line}: {cause}. {way_out}")

    def _new_cells(self) -> Iterator[list[TypedCell]]:
        with self._rows_file.open(encoding="utf-8", newline="\n") as lines:
            for line in lines:
                fields = parse_object(line)
                yield [_typed(fields[column]) for column in self._new_columns]

    def _own_cells(self, row: PromptRow) -> list[TypedCell]:
        return list(row.typed_cells) or list(map(_typed, self._table.values_of(row)))

    def _rows(self) -> Iterator[list[TypedCell]]:
        for new, row in zip(self._new_cells(), self._table.rows(), strict=False):
            yield [*self._own_cells(row), *new]

    def _write_workbook(self, path: Path) -> None:
        import openpyxl

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet(getattr(self._table.typed, "title", None))
        sheet.append([_excel_cell(sheet, TypedCell(name)) for name in self._columns])
        for row in self._rows():
            if any(isinstance(cell.value, str) and len(_escaped(cell.value)) > _MOST_CHARACTERS for cell in row):
                cut = f"A cell is cut to Excel's {_MOST_CHARACTERS:,} characters. {self._rows_file.name} has all of it."
                row[-1] = TypedCell(f"{cut} {row[-1].value or ''}".strip())
            sheet.append([_excel_cell(sheet, cell) for cell in row])
        with path.open("wb") as file:
            workbook.save(file)

    def _write_parquet(self, path: Path) -> None:
        """The columns of a Parquet input are copied as they are. Any other gets the one type that all its cells fit."""
        import pyarrow
        import pyarrow.parquet

        source = self._table.typed if isinstance(self._table.typed, ParquetTable) else None
        rows: Callable[[], Iterator[list[TypedCell]]] = self._new_cells if source else self._rows
        names = self._new_columns if source else unique_names(self._columns)
        types = _arrow_types(rows(), len(names))
        fields = [*(source.schema if source else ()), *map(pyarrow.field, names, types)]
        schema = pyarrow.schema(fields, source.schema.metadata if source else None)
        own_batches, left = source.batches() if source else None, rows()
        with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
            while True:
                own = next(own_batches, None) if own_batches else None
                part = list(islice(left, own.num_rows if own is not None else PARQUET_BATCH))
                if not part:
                    break
                arrays = list(map(_arrow_array, zip(*part, strict=True), types))
                copied = own.slice(0, len(part)).columns if own is not None else []
                writer.write_batch(pyarrow.RecordBatch.from_arrays([*copied, *arrays], schema=schema))


def _typed(value: Value) -> TypedCell:
    """A number that a float would change stays text, and so does a list or an object."""
    if not isinstance(value, JsonText):
        return TypedCell(value)
    if value.text[0] in "[{" or len(value.text) > 30:
        return TypedCell(value.text)
    parsed = json.loads(value.text)
    if isinstance(parsed, float) and math.isnan(parsed):
        return TypedCell(None)
    is_changed = isinstance(parsed, float) and (math.isinf(parsed) or Decimal(repr(parsed)) != Decimal(value.text))
    return TypedCell(value.text if is_changed else parsed)


def _escaped(text: str) -> str:
    return _ESCAPED_IN_EXCEL.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _excel_cell(sheet: Any, typed: TypedCell) -> Any:
    from openpyxl.cell import WriteOnlyCell

    value = typed.value
    if not _excel_holds(value):
        value = cell_text(as_value(value)) or None
    cell = WriteOnlyCell(sheet, _escaped(value) if isinstance(value, str) else value)
    if isinstance(value, str):
        cell.data_type = "s"  # or text that begins with = would be a formula
    if typed.number_format != "General":
        cell.number_format = typed.number_format
    return cell


def _excel_holds(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= _MOST_DIGITS
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return value is None or isinstance(value, str | datetime.timedelta)


def _arrow_types(rows: Iterable[list[TypedCell]], width: int) -> list[Any]:
    import pyarrow

    kinds: list[set[object]] = [set() for _ in range(width)]
    for row in rows:
        for seen, cell in zip(kinds, row, strict=True):
            if type(cell.value) is int and abs(cell.value) > 2**53:  # which a float would round
                seen.add("long" if abs(cell.value) < 2**63 else str)
            elif cell.value is not None:
                seen.add(type(cell.value))
    fitting = (
        ({bool}, pyarrow.bool_()),
        ({int, "long"}, pyarrow.int64()),
        ({int, float}, pyarrow.float64()),
        ({datetime.date}, pyarrow.date32()),
        ({datetime.date, datetime.datetime}, pyarrow.timestamp("us")),
        ({datetime.time}, pyarrow.time64("us")),
    )
    return [next((type for fits, type in fitting if seen and seen <= fits), pyarrow.string()) for seen in kinds]


def _arrow_array(cells: Sequence[TypedCell], arrow_type: Any) -> Any:
    import pyarrow

    def converted(value: Any) -> object:
        if value is not None and arrow_type == pyarrow.string():
            return cell_text(as_value(value)).encode(errors="backslashreplace").decode()
        if type(value) is datetime.date and pyarrow.types.is_timestamp(arrow_type):
            return datetime.datetime.combine(value, datetime.time.min)
        return value

    return pyarrow.array([converted(cell.value) for cell in cells], arrow_type)
