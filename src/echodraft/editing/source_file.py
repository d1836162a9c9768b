"""A file that is being edited. The model sees line feeds, and the file keeps its own line ends and encoding."""

import difflib
import io
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from echodraft.errors import EchodraftError
from echodraft.files import file_encoding, replacing


class SourceFile:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise EchodraftError(f"{path} is not a regular file.")
        self.path, self._encoding = path, file_encoding(path)
        self._data = path.read_bytes()
        self._lines = _lines(self._data.decode(self._encoding, "replace"))
        if "".join(self._lines).encode(self._encoding, "replace") != self._data or "\0" in "".join(self._lines):
            raise EchodraftError(f"{path} is not text that can be written back unchanged. Save it as UTF-8.")
        self.text = "".join(f"{_bare(line)}\n" for line in self._lines)
        if not self.text.strip():
            raise EchodraftError(f"{path} is empty.")

    def lines_of(self, text: str) -> list[str]:
        """A line that stays keeps its end, and a new one gets the commonest. So does the end of the file."""
        old, new = list(map(_bare, self._lines)), list(map(_bare, _lines(text)))
        ends = [line[len(bare) :] for line, bare in zip(self._lines, old, strict=True)]
        usual = [*Counter(filter(None, ends)).most_common(1), ("\n", 0)][0][0]
        kept = {
            start + offset: ends[source + offset]
            for source, start, length in difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
            for offset in range(length)
        }
        lines = [line + (kept.get(index) or usual) for index, line in enumerate(new)]
        return lines if ends[-1] else [*lines[:-1], *new[-1:]]

    def diff(self, lines: list[str]) -> Iterator[str]:
        """Yield the lines of a unified diff that `git apply` takes."""
        name = Path(os.path.relpath(self.path)).as_posix()
        for line in difflib.unified_diff(self._lines, lines, f"a/{name}", f"b/{name}"):
            yield line if line.endswith(("\n", "\r")) else f"{line}\n\\ No newline at end of file\n"

    def write(self, lines: list[str]) -> None:
        try:
            data = "".join(lines).encode(self._encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise EchodraftError(
                f"it is in {self._encoding}, which lacks {character!r}, so it was left alone."
            ) from None
        with replacing(self.path, 0o600) as scratch:
            scratch.write_bytes(data)
            with suppress(OSError, AttributeError):  # only some users, on some systems, may choose the owner
                os.chown(scratch, (status := self.path.stat()).st_uid, status.st_gid)
            if not self.path.is_file() or self.path.read_bytes() != self._data:
                raise EchodraftError("it changed while the model was at work, so it was left alone.")


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _bare(line: str) -> str:
    return line.rstrip("\r\n")
