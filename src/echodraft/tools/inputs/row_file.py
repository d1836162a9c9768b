"""A user's file of rows: its encoding, whether it is CSV or JSON, and its rows."""

import io
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from echodraft.tools.inputs.csv_rows import CsvHeader, CsvRow, csv_rows, find_header
from echodraft.tools.inputs.json_array import array_rows
from echodraft.tools.inputs.json_rows import JsonRow, json_rows, json_values
from echodraft.util.errors import EchodraftError
from echodraft.util.reading import file_encoding, read_lines, read_start, read_text

CSV_SUFFIXES = (".csv", ".tsv")
JSONL_SUFFIXES = (".jsonl", ".ndjson")
_HEAD_LINES = 100  # enough to find the header in
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_ARRAY_START = re.compile(r"\[\s*(\{|\]\s*$)")
_PIECE = 1 << 14  # characters
_GZIP = b"\x1f\x8b"
_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\0": "an Arrow file",
    b"SQLite format 3\0": "an SQLite database",
    b"%PDF-": "a PDF document",
    _GZIP: "compressed with gzip",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


class RowFile:
    def __init__(self, path: Path, encoding: str = "utf-8", text: str | None = None, *, gzipped: bool = False) -> None:
        """Without its `text`, the file is read again for each use, and never held whole."""
        self.path = path
        self.encoding = encoding
        self._text = text
        self._gzipped = gzipped

    @classmethod
    def streamed(cls, path: Path, encoding: str | None = None) -> "RowFile":
        """Open a regular file of any size. `encoding` is the value of --encoding."""
        gzipped = read_start(path, len(_GZIP)) == _GZIP
        _refuse_binary(path, gzipped=gzipped)
        return cls(path, file_encoding(path, encoding, gzipped=gzipped), gzipped=gzipped)

    @classmethod
    def loaded(cls, path: Path) -> "RowFile":
        """Read a file or a pipe whole. Only CSV may be in a code page, as spreadsheets save it."""
        if path.suffix.lower() in CSV_SUFFIXES:
            file = cls.streamed(path)
            return cls(path, file.encoding, file.text())
        if path.is_file():
            _refuse_binary(path)
        return cls(path, text=read_text(path))

    def text(self) -> str:
        return "".join(self._lines())

    @cached_property
    def start(self) -> str:
        """The first lines, from the first character that is not a space. An empty file has none."""
        head = "".join(islice(self._pieces(), _HEAD_LINES)) if self._text is None else self._text
        return head.lstrip()

    @property
    def holds_json(self) -> bool:
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        return suffix in (*JSONL_SUFFIXES, ".json") or bool(_JSON_START.match(self.start))

    def csv_header(self, is_wanted: Callable[[str], bool]) -> CsvHeader | None:
        return find_header(self._head, is_wanted)

    def csv_rows(self, header: CsvHeader) -> Iterator[CsvRow]:
        return csv_rows(self._lines(), header, str(self.path))

    def json_rows(self) -> Iterator[JsonRow]:
        """Yield each object of JSONL or of one array, as it is written. A bad line of JSONL has a fault."""
        return (
            array_rows(self._pieces(), str(self.path)) if _ARRAY_START.match(self.start) else json_rows(self._lines())
        )

    def json_values(self) -> Iterator[tuple[int, object]]:
        """Yield each value with its line, in any layout. A bad one is an error, since its end is not known."""
        return json_values(self.text(), str(self.path))

    @cached_property
    def _head(self) -> list[str]:
        return list(islice(self._lines(), _HEAD_LINES))

    def _lines(self) -> Iterator[str]:
        """A streamed file keeps its line ends, since `batch` copies cells as they are."""
        if self._text is None:
            return read_lines(self.path, self.encoding, gzipped=self._gzipped)
        return io.StringIO(self._text, newline=None)

    def _pieces(self) -> Iterator[str]:
        """An array is often one long line."""
        if self._text is None:
            return read_lines(self.path, self.encoding, gzipped=self._gzipped, longest=_PIECE)
        return self._lines()


def _refuse_binary(path: Path, *, gzipped: bool = False) -> None:
    """Name a binary format, since no --encoding would help."""
    start = read_start(path, max(map(len, _SIGNATURES)), gzipped=gzipped)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise EchodraftError(f"{path} is not text: it is {kind}. Give its rows as plain CSV or JSONL.")
