"""The file of answers, which can be resumed after a kill at any point.

Rows are added in the input's order. Each goes into the progress file first, and then into the output. So whatever the
output has past its recorded length is either a part of that row, and is cut, or is not ours, and is never touched.
"""

import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from echodraft.tools.batch.progress_file import Progress, ProgressFile
from echodraft.tools.batch.work import OutputRow
from echodraft.util.errors import EchodraftError
from echodraft.util.hashing import file_crc32
from echodraft.util.locks import Lock, try_lock
from echodraft.util.paths import real_path
from echodraft.util.writing import replacing, write_all

_WAYS_OUT = "Give --overwrite to start again, or choose another -o."
_NEUTRAL_SUFFIXES = ("", ".txt")  # they promise no format, so the output has the input's
_VERSION_1_TOO_LONG = re.compile(rb"this model's maximum context length is ([\d,]+) tokens, the answer included")


class OutputFile:
    progress: Progress  # once a run has begun

    def __init__(self, path: Path, mode: int, stack: ExitStack, *, needs_progress_file: bool, overwrite: bool) -> None:
        """Take the lock. Then call `resume`, or `adopt` if the output does not need its progress file.

        What is there is not overwritten until `resume`, so that a run which cannot start loses nothing.
        """
        self._overwrite = overwrite
        self.path = path
        self._mode = mode
        self._stack = stack
        progress_path = path.with_name(f"{path.name}.progress")
        if path.exists() and not path.is_file():
            raise EchodraftError(f"Cannot write {path}: it is not a regular file, which a run needs to be resumed.")
        if needs_progress_file and not overwrite and self._size() and not progress_path.exists():
            raise self._refusal("it was not written by `echodraft batch`, or its .progress file is gone")
        progress_path.touch(mode)
        if try_lock(progress_path, stack) is Lock.BUSY:
            raise EchodraftError(f"Another run is writing {path}.")
        stack.callback(_remove_if_empty, progress_path)  # once it is closed, as Windows needs
        self._progress_file = ProgressFile(stack.enter_context(progress_path.open("r+b", buffering=0)))
        self._unexplained = b""  # what lies past the recorded length, and is not known to be ours
        self._was_version_1 = False

    def check(self, run: Callable[[], str], count: int, version_1_run: Callable[[], str]) -> None:
        """Refuse an output as `resume` would, as far as that can be known before the model is loaded."""
        if self._size() and not self._overwrite:
            self._read_progress(run(), count, version_1_run)

    def whole_progress(self) -> Progress:
        """Return the record of an output that has nothing but whole rows, of whichever run."""
        if not self._size():
            raise EchodraftError(f"{self.path} has no rows yet, so none have failed. Leave out --retry-errors.")
        recorded, _ = self._recorded()
        self._check_unchanged(recorded)
        if self._size() > recorded.length:
            raise EchodraftError(
                f"{self.path} is left alone, since it has more than its run recorded. Finish that run."
            )
        return recorded

    def replace_with(self, other: "OutputFile") -> None:
        """The new record is noted first, as the pending row, so that after a kill either file has one."""
        earlier = self.whole_progress()
        self.progress = other.progress.model_copy(update={"exported_checksums": earlier.exported_checksums})
        self._progress_file.write(earlier, pending=self.progress.model_dump_json().encode())
        other._file.close()  # as Windows needs
        other.path.replace(real_path(self.path))
        self._progress_file.write(self.progress)
        other._progress_file.clear()

    def check_may_export(self, path: Path) -> None:
        """Only what an earlier run made of these rows may be replaced."""
        if self._overwrite or not path.exists() or not path.stat().st_size:
            return
        exported = self._recorded()[0].exported_checksums if self._size() else []
        if not path.is_file() or file_crc32(path, path.stat().st_size) not in exported:
            raise EchodraftError(
                f"{path} is left alone, since `echodraft batch` did not write it, or it was changed. {_WAYS_OUT}"
            )

    def export(self, path: Path, write: Callable[[Path], None]) -> None:
        """Have `write` make another file of the rows, which then takes the place of `path`."""
        self.check_may_export(path)
        with replacing(path, self._mode) as scratch:
            write(scratch)
            checksums = [*self.progress.exported_checksums[-1:], file_crc32(scratch, scratch.stat().st_size)]
            self.progress.exported_checksums = checksums
            self._progress_file.write(self.progress)

    def resume(self, start: Progress, opening: bytes, count: int, version_1_run: Callable[[], str]) -> Progress:
        """Begin the run that `start` describes, or go on with it. The result is kept up to date.

        `version_1_run` gives the hash that a progress file of version 1 has for this run.
        """
        self.progress = start
        if self._size() and not self._overwrite:
            self._load_progress(count, version_1_run)
        else:
            if self._size():
                os.truncate(self.path, 0)
            self._progress_file.write(start)
        self._open()
        if not self.progress.length:
            self._append(opening)
        return self.progress

    def adopt(self, run: str, rows: int, length: int) -> None:
        """Go on after the first `length` bytes, whose rows the caller has found to be this run's. The rest is cut.

        This is for rows that name their own run, so the progress file is not kept.
        """
        self._open()
        self.progress = Progress(run=run, rows=rows, length=length, checksum=file_crc32(self.path, length))
        self._file.truncate(length)
        self._expected_size = length
        self._stack.callback(self._progress_file.clear)

    def add(self, row: OutputRow) -> None:
        if self._was_version_1 and row.fixed_start and _is_one_line(self._unexplained, row.fixed_start):
            self._unexplained = b""  # this row as the last run wrote it, with another time and id in its response
        self._append(row.data)
        self.progress.rows += 1
        if row.error:
            self.progress.failed += 1
        if row.cut:
            self.progress.cut += 1
        if row.context_full:
            self.progress.context_full += 1
        if not self._unexplained:
            self._progress_file.write(self.progress)

    def finish(self) -> None:
        """Check that the file under the output's name is, byte for byte, what was written."""
        if self._unexplained:
            raise self._rows_were_added(self.progress.rows)
        self._check_untouched()
        if file_crc32(self.path, self.progress.length) != self.progress.checksum:
            raise self._changed_during_run()

    def _open(self) -> None:
        if not self.path.exists():
            self.path.touch(self._mode)
        self._file = self._stack.enter_context(self.path.open("r+b", buffering=0))
        self._expected_size = self._size()

    def _load_progress(self, count: int, version_1_run: Callable[[], str]) -> None:
        start = self.progress
        recorded, pending = self._read_progress(start.run, count, version_1_run)
        self._was_version_1 = recorded.echodraft_batch == 1
        if self._was_version_1:
            recorded = self._with_context_of_errors(recorded)
        self._check_context(recorded, start)
        self.progress = recorded.model_copy(
            update=start.model_dump(include={"echodraft_batch", "run", "n_ctx", "n_ctx_given"})
        )
        with self.path.open("rb") as file:
            file.seek(recorded.length)
            tail = file.read()
        if not pending.startswith(tail):
            self._unexplained = tail

    def _read_progress(self, run: str, count: int, version_1_run: Callable[[], str]) -> tuple[Progress, bytes]:
        recorded, pending = self._recorded()
        if recorded.run != (version_1_run() if recorded.echodraft_batch == 1 else run):
            raise self._refusal("it holds the answers to another input, or of another model or settings")
        self._check_unchanged(recorded)
        if self._size() > recorded.length and recorded.rows == count:
            raise self._rows_were_added(recorded.rows)
        return recorded, pending

    def _recorded(self) -> tuple[Progress, bytes]:
        try:
            recorded, pending = self._progress_file.read()
        except ValidationError:
            raise self._refusal("its .progress file is damaged, or is from a later release") from None
        if pending.startswith(b'{"echodraft_batch"'):  # see `replace_with`
            with suppress(ValidationError):
                successor = Progress.model_validate_json(pending)
                if self._size() == successor.length and self._begins_with(successor):
                    return successor, b""
        return recorded, pending

    def _begins_with(self, recorded: Progress) -> bool:
        return self._size() >= recorded.length and file_crc32(self.path, recorded.length) == recorded.checksum

    def _check_unchanged(self, recorded: Progress) -> None:
        if not self._begins_with(recorded):
            raise self._refusal("it was changed after it was written")

    def _with_context_of_errors(self, recorded: Progress) -> Progress:
        """Version 1 has no context, but a row that was too long for it names it. Without one, take this run's."""
        if recorded.failed:
            with self.path.open("rb") as file:
                for line in file:
                    if found := _VERSION_1_TOO_LONG.search(line):
                        n_ctx = int(found[1].replace(b",", b""))
                        return recorded.model_copy(update={"n_ctx": n_ctx, "context_full": 1})
        return recorded.model_copy(update={"n_ctx": self.progress.n_ctx})

    def _check_context(self, recorded: Progress, start: Progress) -> None:
        """A context that only followed the free memory may change, so long as it has made no difference."""
        matters = recorded.n_ctx_given or start.n_ctx_given or recorded.context_full
        if recorded.n_ctx != start.n_ctx and matters:
            raise EchodraftError(
                f"{self.path} is left alone, since it was answered with a context of {recorded.n_ctx:,} tokens, "
                f"and this run has {start.n_ctx:,}. Give -c {recorded.n_ctx} to go on. To answer every row with the "
                "new context, give --overwrite, or choose another -o."
            )

    def _append(self, data: bytes) -> None:
        """Rows that the progress file does not know of are ours only if they come out the same again."""
        self._check_untouched()
        if self._unexplained.startswith(data):
            self._unexplained = self._unexplained[len(data) :]
        elif data.startswith(self._unexplained):
            self._unexplained = b""
            self._write(data)
        else:
            raise self._rows_were_added(self.progress.rows)
        self.progress.length += len(data)
        self.progress.checksum = zlib.crc32(data, self.progress.checksum)

    def _write(self, data: bytes) -> None:
        self._file.seek(self.progress.length)
        if self._expected_size > self.progress.length:
            self._file.truncate()  # the part of a row that the last run left
        self._progress_file.write(self.progress, pending=data)
        write_all(self._file, data)
        os.fsync(self._file.fileno())
        self._expected_size = self.progress.length + len(data)

    def _check_untouched(self) -> None:
        """Editors and `sed -i` put a new file under the name, and our writes would go on into the old one."""
        try:
            named = self.path.stat()
        except FileNotFoundError:
            raise self._changed_during_run() from None
        if not os.path.samestat(named, os.fstat(self._file.fileno())) or named.st_size != self._expected_size:
            raise self._changed_during_run()

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _changed_during_run(self) -> EchodraftError:
        return EchodraftError(
            f"{self.path} was changed, replaced or removed by another program after {self.progress.rows:,} rows, so "
            "the run has stopped. If those rows are as they were written, the same command goes on from there."
        )

    def _rows_were_added(self, rows: int) -> EchodraftError:
        return EchodraftError(
            f"{self.path} is left alone, since it goes on after its {rows:,} answered rows with text "
            "that is not known to be this run's. Move that text elsewhere to go on, or choose another -o."
        )

    def _refusal(self, cause: str) -> EchodraftError:
        return EchodraftError(f"{self.path} is left alone, since {cause}. {_WAYS_OUT}")


@contextmanager
def writing(
    path: Path, mode: int, *, needs_progress_file: bool = True, overwrite: bool = False
) -> Iterator[OutputFile]:
    try:
        with ExitStack() as stack:
            yield OutputFile(path, mode, stack, needs_progress_file=needs_progress_file, overwrite=overwrite)
    except OSError as error:
        raise EchodraftError(f"Cannot write {path}: {error.strerror}. The same command goes on from here.") from None


def check_output_suffix(path: Path, suffixes: Collection[str]) -> None:
    if path.suffix.lower() not in (*suffixes, *_NEUTRAL_SUFFIXES):
        raise EchodraftError(
            f"Cannot write {path}: these answers cannot be written as {path.suffix}. "
            f"End its name with one of {', '.join(suffixes)}."
        )


def _is_one_line(text: bytes, start: bytes) -> bool:
    return text.startswith(start) and b"\n" not in text[:-1]


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        if not path.stat().st_size:
            path.unlink()
