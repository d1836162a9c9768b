"""A file that is being edited. The model sees line feeds, and the file keeps its own line ends and encoding."""

import codecs
import io
import os
from collections import Counter
from pathlib import Path

from echodraft.tools.edit.diffs import matching_runs, unified_diff
from echodraft.tools.edit.losses import loss_in
from echodraft.tools.edit.overwriting import overwrite
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import real_path
from echodraft.util.reading import file_encoding, read_bytes, wrong_encoding

_MARK = "\ufeff"  # the byte order mark


class SourceFile:
    """`text` is what the model sees. A `content` is a whole text as it is stored, with its mark and its line ends."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if real_path(path).exists() and not path.is_file():
            raise EchodraftError(f"{path} is not a regular file.")
        self.path = path
        self._data = read_bytes(path)
        self._encoding = _keeping_mark(file_encoding(path, encoding), self._data)
        try:
            self._content = self._data.decode(self._encoding)
        except UnicodeError:
            raise wrong_encoding(path, self._encoding) from None
        if "\0" in self._content or self._content.encode(self._encoding, "replace") != self._data:
            raise EchodraftError(f"{path} is not text that can be written back unchanged. Save it as UTF-8.")
        self._mark = _MARK if self._content.startswith(_MARK) else ""
        self._lines = _lines(self._content.removeprefix(_MARK))
        self.text = "".join(f"{_bare(line)}\n" for line in self._lines)
        if not self.text.strip():
            raise EchodraftError(f"{path} is empty.")

    def content_of(self, text: str) -> str:
        """A line that stays keeps its end, and a new one gets the commonest. The last has one only if it had."""
        old, new = _bare_lines(self.text), _bare_lines(text)
        old_ends = [line[len(bare) :] for line, bare in zip(self._lines, old, strict=True)]
        counts = Counter(end for end in old_ends if end)
        usual = max(counts, key=counts.__getitem__, default="\n")
        ends = [usual] * len(new)
        for old_start, new_start, length in matching_runs(old, new):
            ends[new_start : new_start + length] = [end or usual for end in old_ends[old_start : old_start + length]]
        if not old_ends[-1]:
            ends[-1] = ""
        return self._mark + "".join(line + end for line, end in zip(new, ends, strict=True))

    def changes(self, content: str) -> bool:
        return content != self._content

    def loss_in(self, text: str) -> str | None:
        return loss_in(_bare_lines(self.text), _bare_lines(text))

    def diff(self, content: str) -> str:
        return "".join(self._diff(content))

    def patch(self, content: str) -> bytes:
        """Return the diff in the file's own encoding, as `git apply` needs it. No patch applies to UTF-16 or UTF-32."""
        header, hunks = self._diff(content)
        return os.fsencode(header) + (hunks.encode() if self._encoding.startswith("utf") else self._encoded(hunks))

    def write(self, content: str) -> None:
        overwrite(self.path, self._data, self._encoded(content))

    def _diff(self, content: str) -> tuple[str, str]:
        name = Path(os.path.relpath(real_path(self.path))).as_posix()  # git does not patch through a link
        # To git, only a line feed ends a line.
        old, new = (io.StringIO(each, newline="\n").readlines() for each in (self._content, content))
        return unified_diff(old, new, name)

    def _encoded(self, text: str) -> bytes:
        try:
            return text.encode(self._encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise EchodraftError(
                f"it is in {self._encoding}, which lacks {character!r}, so it was left alone. Save it as UTF-8."
            ) from None


def _keeping_mark(encoding: str, data: bytes) -> str:
    """Return the codec that leaves the byte order mark in the text, and so writes it back as it was."""
    if encoding in ("utf-16", "utf-32"):
        is_big_endian = data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
        return f"{encoding}-be" if is_big_endian else f"{encoding}-le"
    return encoding.removesuffix("-sig")


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _bare_lines(text: str) -> list[str]:
    return [_bare(line) for line in _lines(text)]


def _bare(line: str) -> str:
    return line.rstrip("\r\n")
