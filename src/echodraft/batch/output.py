"""The file of answers, which a run that is killed at any point can go on with.

Rows are added in the input's order. Once one is on disk, OUTPUT.progress notes how many there are, their length and
their checksum, beside a hash of the input and the settings. Whatever lies past that length is half a row, and is cut.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from echodraft.batch.work import Written
from echodraft.errors import EchodraftError
from echodraft.files import try_lock

_NOTE_BYTES = 256  # one write of a fixed size replaces the note, and cannot be torn
_BLOCK = 1 << 20


class Progress(BaseModel):
    echodraft_batch: int = 1
    run: str
    rows: int = 0
    failed: int = 0
    cut: int = 0
    length: int = 0
    checksum: int = 0


class Output:
    def __init__(self, path: Path, mode: int, stack: ExitStack) -> None:
        self._path, self._mode, self._stack = path, mode, stack
        note = path.with_name(f"{path.name}.progress")
        if path.exists() and not path.is_file():
            raise EchodraftError(f"Cannot write {path}: it is not a regular file, which a run needs to be resumed.")
        if self._size() and not note.exists():
            raise self._refusal("it was not written by `echodraft batch`, or its .progress file is gone")
        note.touch(mode)
        if try_lock(note, stack) is False:
            raise EchodraftError(f"Another run is writing {path}.")
        self._note = stack.enter_context(note.open("r+b", buffering=0))
        stack.callback(lambda: None if note.stat().st_size else note.unlink())

    def resume(self, run: str, opening: bytes, count: int) -> Progress:
        """Begin the run that has this hash, or go on with it. The result is kept up to date."""
        self.progress = self._noted(run, count) if self._size() else Progress(run=run)
        self._save()
        self._path.touch(self._mode)
        self._file = self._stack.enter_context(self._path.open("r+b", buffering=0))
        self._file.truncate(self._file.seek(self.progress.length))
        if not self.progress.length:
            self._append(opening)
        return self.progress

    def add(self, row: Written) -> None:
        self.progress.rows += 1
        self.progress.failed += bool(row.error)
        self.progress.cut += row.cut
        self._append(row.data)

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _noted(self, run: str, count: int) -> Progress:
        try:
            noted = Progress.model_validate_json(self._note.read())
        except ValidationError:
            raise self._refusal("its .progress file is damaged") from None
        if noted.run != run:
            raise self._refusal("it holds the answers to another input, or of another model or settings")
        checksum = 0
        with self._path.open("rb") as file:
            for start in range(0, noted.length, _BLOCK):
                checksum = zlib.crc32(file.read(min(_BLOCK, noted.length - start)), checksum)
        if checksum != noted.checksum or (noted.rows == count and self._size() != noted.length):
            raise self._refusal("it was changed after it was written")
        return noted

    def _append(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            left = left[self._file.write(left) :]
        os.fsync(self._file.fileno())
        self.progress.length += len(data)
        self.progress.checksum = zlib.crc32(data, self.progress.checksum)
        self._save()

    def _save(self) -> None:
        self._note.seek(0)
        self._note.write(self.progress.model_dump_json().encode().ljust(_NOTE_BYTES - 1) + b"\n")

    def _refusal(self, cause: str) -> EchodraftError:
        return EchodraftError(f"{self._path} is left alone, since {cause}. Remove it, or choose another -o.")


@contextmanager
def writing(path: Path, mode: int) -> Iterator[Output]:
    try:
        with ExitStack() as stack:
            yield Output(path, mode, stack)
    except OSError as error:
        raise EchodraftError(f"Cannot write {path}: {error.strerror}. The same command goes on from here.") from None
