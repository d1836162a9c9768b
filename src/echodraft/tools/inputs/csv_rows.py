"""Reading CSV as spreadsheets save it: with any of their separators, and with titles above the header."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from echodraft.util.errors import EchodraftError

_SEPARATORS = ",;\t|"
TITLE_ROWS = 20  # the most that may stand above the header


class CsvHeader(NamedTuple):
    columns: list[str]
    separator: str
    rows_above: int
    padded: bool  # whether a space follows each separator, as people type it


class CsvRow(NamedTuple):
    line: int
    cells: list[str]  # one for each column
    fault: str = ""


class _Candidate(NamedTuple):
    header: CsvHeader
    wanted_columns: int

    def rank(self) -> tuple[int, bool, int, int]:
        columns = self.header.columns
        is_title = self.header.rows_above == 0 and not "".join(columns[1:]).strip()
        return self.wanted_columns, not is_title, -self.header.rows_above, len(columns)


def column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find_header(lines: Sequence[str], is_wanted: Callable[[str], bool]) -> CsvHeader | None:
    """Return the first row that names the most wanted columns. A title may name one too, but has fewer cells."""
    declared = re.match(r'"?sep=(.)', "".join(lines[:1]))  # Excel's way to name the separator
    candidates: list[_Candidate] = []
    for separator in declared[1] if declared else _SEPARATORS:
        with suppress(csv.Error):
            for above, cells in enumerate(islice(_reader(lines, separator, padded=True), TITLE_ROWS)):
                wanted = sum(map(is_wanted, cells))
                if wanted:
                    unpadded = next(islice(_reader(lines, separator, padded=False, strict=False), above, None))
                    candidates.append(_Candidate(CsvHeader(cells, separator, above, unpadded != cells), wanted))
    if not candidates:
        return None
    wide = [each for each in candidates if len(each.header.columns) > 1]
    if wide:
        return max(wide, key=_Candidate.rank).header
    # In a table of one column, the header looks like a title, and a later cell may repeat its name.
    return min(candidates, key=lambda each: each.header.rows_above).header


def csv_rows(lines: Iterable[str], header: CsvHeader, name: str) -> Iterator[CsvRow]:
    """Yield the rows under the header that are not empty. A fault that hides where its row ends is an error."""
    latest_line = ""

    def noting_latest() -> Iterator[str]:
        nonlocal latest_line
        for text in lines:
            latest_line = text
            yield text

    reader = _reader(noting_latest(), header.separator, padded=header.padded)
    width = len(header.columns)
    next(islice(reader, header.rows_above, None))
    while True:
        line = reader.line_num + 1
        fault = ""
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line or "end of data" in str(error):
                raise EchodraftError(f"{name}, line {line}: not valid CSV ({error}). Is a quote left open?") from None
            cells = _split_with_stray_quotes(latest_line, header)
            if len(cells) < width:  # a stray quote may have joined two of them
                fault = f"not valid CSV ({error})"
        if width > 1 and "".join(cells[width:]).strip():  # a sheet of one column does not quote other separators
            fault = f"it has more cells than the header, so put text with {header.separator!r} in quotes"
        if width == 1 or fault:
            cells[width - 1 :] = [header.separator.join(cells[width - 1 :])]
        if fault or "".join(cells).strip():
            missing = [""] * (width - len(cells))
            yield CsvRow(line, cells[:width] + missing, fault)


def _split_with_stray_quotes(line: str, header: CsvHeader) -> list[str]:
    """Split a line that the csv module refuses. A cell that is not properly quoted stays as it is written.

    That module's lenient mode would not do, since it drops some of such a cell's quotes.
    """
    separator = re.escape(header.separator)
    padding = " *" if header.padded else ""
    properly_quoted = r'"(?P<inside>(?:[^"]|"")*)"'
    # As in "He said "hi", then left". A quote after a digit is an inch mark, and ends no pair: "5" disk",6" pipe
    with_paired_quotes = rf'"[^"]*"(?:"[^"]*(?<!\d)"|[^"{separator}])*'
    plain = rf"[^{separator}]*"
    cell = re.compile(rf"{padding}(?:{properly_quoted}|(?P<written>{with_paired_quotes}|{plain})){separator}")
    return [
        found["written"] if found["inside"] is None else found["inside"].replace('""', '"')
        for found in cell.finditer(line.rstrip("\r\n") + header.separator)
    ]


def _reader(lines: Iterable[str], separator: str, *, padded: bool, strict: bool = True) -> Any:
    csv.field_size_limit(2**31 - 1)
    return csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=strict)
