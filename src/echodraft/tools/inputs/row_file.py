"""Which kinds of file `batch` reads and writes. Any other is refused before the model is loaded."""

from collections.abc import Collection
from pathlib import Path

from echodraft.util.errors import EchodraftError
from echodraft.util.reading import file_encoding

JSONL_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSONL_SUFFIXES)
_NEUTRAL_SUFFIXES = ("", ".txt")  # they promise no format, so the output has the input's
_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\0": "an Arrow file",
    b"SQLite format 3\0": "an SQLite database",
    b"%PDF-": "a PDF document",
    b"\x1f\x8b": "compressed with gzip",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def input_encoding(path: Path, named: str | None) -> str:
    """Return the encoding of an input. A binary format is refused by name, since no --encoding would help."""
    try:
        with path.open("rb") as file:
            start = file.read(max(map(len, _SIGNATURES)))
    except OSError as error:
        raise EchodraftError(f"Cannot read {path}: {error.strerror}.") from None
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise EchodraftError(f"{path} is not text: it is {kind}. Give its rows as plain CSV or JSONL.")
    return file_encoding(path, named)


def check_output_suffix(path: Path, suffixes: Collection[str]) -> None:
    if path.suffix.lower() not in (*suffixes, *_NEUTRAL_SUFFIXES):
        raise EchodraftError(
            f"Cannot write {path}: these answers cannot be written as {path.suffix}. "
            f"End its name with one of {', '.join(suffixes)}."
        )
