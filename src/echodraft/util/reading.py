"""Reading text files in the encodings that people save them in."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike, storable_text
from echodraft.util.progress import warn_once


class Guess(NamedTuple):
    encoding: str
    confidence: float


def guess_encoding(data: bytes) -> Guess:
    """Name the likeliest codec. ASCII counts as UTF-8, and so does binary data, which then fails to decode."""
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) or 1, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"
    if data.isascii() and not encoding.startswith("utf"):
        encoding = "utf-8"
    return Guess(encoding, found["confidence"])


def read_bytes(path: PathLike) -> bytes:
    """Read a file, or standard input for "-"."""
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise EchodraftError(f"Cannot read {_name_of(path)}: {error.strerror}.") from None


def read_text(path: PathLike) -> str:
    """Read a Unicode text file, or standard input for "-", with its line ends as they are."""
    data = read_bytes(path)
    encoding = guess_encoding(data).encoding
    try:
        return data.decode(encoding if encoding.startswith("utf") else "utf-8")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise EchodraftError(
            f"{_name_of(path)} is not valid {error.encoding.upper()} text (line {line:,}). Save it as UTF-8."
        ) from None


def _name_of(path: PathLike) -> PathLike:
    return "Standard input" if path == "-" else path


@contextmanager
def _opened(path: Path, *, gzipped: bool) -> Iterator[IO[bytes]]:
    try:
        with cast(IO[bytes], gzip.open(path)) if gzipped else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise EchodraftError(f"{path} is cut off or damaged ({error}).") from None
    except OSError as error:
        raise EchodraftError(f"Cannot read {path}: {error.strerror}.") from None


def read_start(path: Path, size: int, *, gzipped: bool = False) -> bytes:
    """A `size` of -1 reads it all."""
    with _opened(path, gzipped=gzipped) as file:
        return file.read(size)


def file_encoding(path: Path, named: str | None = None, *, gzipped: bool = False) -> str:
    """Return the codec for a file that may be in a code page. `named` is the value of --encoding."""
    import chardet

    if named:
        encoding = codec_name(named)
        has_mark = read_start(path, len(codecs.BOM_UTF8), gzipped=gzipped) == codecs.BOM_UTF8
        return "utf-8-sig" if encoding == "utf-8" and has_mark else encoding
    data = read_start(path, -1, gzipped=gzipped)
    encoding, confidence = guess_encoding(data)
    if encoding.startswith("utf"):
        return encoding
    if _reads_as_western(data, encoding):
        encoding = "cp1252"
    elif encoding == "cp1252" or confidence < chardet.MINIMUM_THRESHOLD:
        raise EchodraftError(
            f"{path} is not UTF-8, and its encoding is unclear. Save it as UTF-8, or name it with --encoding: "
            "cp1252 (Western), cp1250 (Central European), cp1251 (Cyrillic), gbk, or another."
        )
    warn_once(f"{storable_text(path)} is read as {encoding}. If that is wrong, save it as UTF-8 or give --encoding.")
    return encoding


def _reads_as_western(data: bytes, encoding: str) -> bool:
    """A few accents give no confidence in any code page, but need no refusal: Excel saves them as Windows-1252.

    Western words never have four accented letters in a row, as those of other scripts would seem to.
    """
    same = data.decode(encoding, "replace") == data.decode("cp1252", "replace")
    return same and not re.search(rb"[\xa1-\xff]{4}", data)


def codec_name(named: str) -> str:
    """Return Python's own name for an encoding that a user named."""
    try:
        "a".encode(named)  # unlike `lookup`, this refuses codecs that are not for text, such as base64
        return codecs.lookup(named).name
    except (LookupError, ValueError):
        raise EchodraftError(
            f"--encoding: {named!r:.40} is not a known encoding. Try utf-8, cp1252, cp1251 or gbk."
        ) from None


def read_lines(path: Path, encoding: str, *, gzipped: bool = False, longest: int = -1) -> Iterator[str]:
    """Stream a file's lines, with their ends as they are. One that is over the `longest` comes in pieces."""
    try:
        with _opened(path, gzipped=gzipped) as file:
            text = io.TextIOWrapper(file, encoding, newline="")
            while line := text.readline(longest):
                yield line
    except UnicodeError:
        raise wrong_encoding(path, encoding) from None


def wrong_encoding(path: Path, encoding: str) -> EchodraftError:
    return EchodraftError(
        f"{path} is not valid {encoding.upper()} text throughout. Save it as UTF-8, or name its --encoding."
    )


def read_nonempty(path: PathLike) -> str:
    """Read text that the work cannot do without. A shell empties the file in `-f notes.txt > notes.txt`."""
    text = read_text(path)
    if not text.strip():
        raise EchodraftError(f"{_name_of(path)} is empty.")
    return text
