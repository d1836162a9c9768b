"""Finding and streaming the documents of a corpus."""

import glob
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

import pathspec

from echodraft.util.errors import EchodraftError
from echodraft.util.reading import guess_encoding

Document = Iterable[str]  # its text, a block at a time

STANDARD_INPUT = Path("-")
_BLOCK = 1 << 18
_HEAD = 8192
_TEXT_FIELDS = ("text", "content", "prompt", "output", "completion", "response")


def find_files(inputs: Sequence[str], skip: Callable[[str], None] = lambda _: None) -> list[Path]:
    """Expand folders and globs. Hidden files often hold secrets, so they count only where an input names them."""
    files: list[Path] = []
    for name in inputs:
        literal = name == "-" or os.path.lexists(name)
        matches = [name] if literal else sorted(glob.glob(name, recursive=True))  # noqa: PTH207  # it may be absolute
        if not matches:
            raise EchodraftError(f"{name} does not exist and matches no file.")
        found: list[Path] = []
        for path in map(Path, matches):
            if path != STANDARD_INPUT and path.is_dir():
                found += _walk(path, _rules_above(path), skip)
            else:
                found.append(path)
        files += dict.fromkeys(found)  # a glob can match both a folder and the files in it
    return files


def read_documents(path: Path, advance: Callable[[int], None], skip: Callable[[str], None]) -> Iterator[Document]:
    """Yield a file as one document, or a JSONL file as one for each row. `advance` is told of the bytes read."""
    with ExitStack() as stack:
        try:
            raw = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        except OSError as error:
            skip(f"{path}: {error.strerror}")
            return
        stream = io.BufferedReader(_Metered(raw, path, advance), _BLOCK)
        if stream.peek(2)[:2] == b"\x1f\x8b":
            stream = io.BufferedReader(_Metered(gzip.GzipFile(fileobj=stream), path, lambda _: None), _BLOCK)
        head = stream.peek(_BLOCK)
        encoding = guess_encoding(head).encoding  # a corpus may be a pipe, or larger than the memory
        if "\0" in head[:_HEAD].decode(encoding, "replace"):
            skip(f"{path}: binary")
            return
        # Models write LF, so line ends are translated, as they are by default.
        text = io.TextIOWrapper(stream, encoding, errors="replace")
        if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
            yield from _rows(text, path, skip)
        else:
            yield iter(lambda: text.read(_BLOCK), "")


class _Metered(io.RawIOBase):
    """Reports progress, and names the file when reading fails."""

    def __init__(self, source: Any, path: Path, advance: Callable[[int], None]) -> None:
        self._source = source
        self._path = path
        self._advance = advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._source.readinto(buffer)
        except (OSError, EOFError, zlib.error) as error:
            raise EchodraftError(f"{self._path} is cut off or damaged: {error}.") from None
        self._advance(count)
        return count


def _rows(text: TextIO, path: Path, skip: Callable[[str], None]) -> Iterator[Document]:
    for number, line in enumerate(text, 1):
        if not line.strip():
            continue
        try:
            texts = list(_texts_in(json.loads(line)))
        except (ValueError, RecursionError):
            skip(f"{path}, line {number}: not JSON")
            continue
        if not texts:
            skip(f"{path}, line {number}: no messages and no text in {', '.join(_TEXT_FIELDS)}")
        for found in texts:
            clean = found.encode(errors="replace").decode().replace("\r\n", "\n")
            yield [clean[at : at + _BLOCK] for at in range(0, len(clean), _BLOCK)]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        for field in ("messages", *_TEXT_FIELDS):
            yield from _texts_in(value.get(field))


_Rules = list[tuple[Path, pathspec.GitIgnoreSpec]]


def _rules_in(folder: Path) -> _Rules:
    try:
        lines = (folder / ".gitignore").read_text("utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    try:
        return [(folder.resolve(), pathspec.GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise EchodraftError(f"Cannot read {folder / '.gitignore'}: {error}.") from None


def _rules_above(folder: Path) -> _Rules:
    """Return the rules of the repository around a folder, unless they ignore that folder, which was asked for."""
    folder = folder.resolve()
    root = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    rules: _Rules = []
    for above in reversed(folder.parents):
        if above.is_relative_to(root):
            rules += _rules_in(above)
    return [] if _is_ignored(folder, True, rules) else rules


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    ending = "/" if is_folder else ""
    for base, spec in reversed(rules):  # the nearest file with a matching pattern decides
        verdict = spec.check_file(path.relative_to(base).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return False


def _is_hidden(path: Path, folder: Path) -> bool:
    """A link is hidden too if the way from its folder to its target leads through a hidden name."""
    way = Path(os.path.relpath(os.path.realpath(path), folder)).parts if path.is_symlink() else ()
    return any(name.startswith(".") and name not in (".", "..") for name in (path.name, *way))


def _walk(folder: Path, rules: _Rules, skip: Callable[[str], None]) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    real = folder.resolve()
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise EchodraftError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for path in entries:
        if path.name in (".git", ".gitignore") or _is_ignored(real / path.name, path.is_dir(), rules):
            continue
        if _is_hidden(path, real):
            skip(f"{path}: hidden; name it to include it")
        elif path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path, rules, skip)
