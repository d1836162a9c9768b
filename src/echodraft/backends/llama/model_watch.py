"""Noticing that a model's file was written to while it is in use.

llama.cpp maps the file, so a pass would read a mix of two models. Moving another file into its place does no harm.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from echodraft.backends.base import PassFailed
from echodraft.models.splits import parts_of
from echodraft.util.hashing import sampled_sha256

_MAPPINGS = Path("/proc/self/maps")


class ModelWatch:
    def __init__(self, path: Path) -> None:
        """Call this before the model is loaded."""
        self._resources = ExitStack()
        self._parts: list[_WatchedFile] = []
        for part in parts_of(path):
            with suppress(OSError):  # loading it will say what is wrong
                self._parts.append(_WatchedFile(self._resources.enter_context(part.open("rb", buffering=0))))

    def guard_mappings(self, earlier: set[tuple[int, int]]) -> None:
        """Keep a read past the end of a file that was emptied from killing the process. See mapped_files.h."""
        with suppress(ImportError):
            from echodraft import _kernels

            for begin, end in self.mappings() - earlier:
                _kernels.guard_mapping(begin, end)
                self._resources.callback(_kernels.release_mapping, begin)

    def mappings(self) -> set[tuple[int, int]]:
        inodes = {str(part.status.st_ino).encode() for part in self._parts}
        if not _MAPPINGS.exists():
            return set()
        ranges = set()
        for line in _MAPPINGS.read_bytes().splitlines():
            addresses, permissions, _, _, inode, *_ = line.split()
            if inode in inodes and permissions.startswith(b"r--s"):
                begin, end = addresses.split(b"-")
                ranges.add((int(begin, 16), int(end, 16)))
        return ranges

    def check(self) -> None:
        for part in self._parts:
            if part.has_changed():
                raise PassFailed(
                    f"The model's file {Path(part.file.name).name} was changed while in use. Load it again. To replace "
                    "a model safely, move the new file into its place."
                )

    def close(self) -> None:
        self._resources.close()


class _WatchedFile:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.status = os.fstat(file.fileno())
        self._samples = sampled_sha256(file)
        self._changed = False

    def has_changed(self) -> bool:
        """A link, a move or a new mode moves the change time too, and `cp -p` sets the time of writing back."""
        before = self.status
        self.status = os.fstat(self.file.fileno())
        was_written = (before.st_size, before.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)
        was_touched = before.st_ctime_ns != self.status.st_ctime_ns
        if was_written or (was_touched and sampled_sha256(self.file) != self._samples):
            self._changed = True
        return self._changed
