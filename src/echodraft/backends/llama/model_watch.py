"""Noticing that a model's file was written to while it is in use.

llama.cpp maps the file, so a pass would read a mix of two models. Moving another file into its place does no harm.
"""

import os
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from echodraft.backends.base import PassFailed
from echodraft.models.splits import parts_of

_SAMPLES, _SAMPLE_BYTES = 256, 512
_MAPPINGS = Path("/proc/self/maps")


class ModelWatch:
    def __init__(self, path: Path) -> None:
        """Call this before the model is loaded."""
        self._resources, self._parts = ExitStack(), list[_Part]()
        for part in parts_of(path):
            with suppress(OSError):  # loading it will say what is wrong
                self._parts.append(_Part(self._resources.enter_context(part.open("rb", buffering=0))))

    def guard_mappings(self, earlier: set[tuple[int, int]]) -> None:
        """Keep a read past the end of a file that was emptied from killing the process. See mapped_files.h."""
        with suppress(ImportError):
            from echodraft import _kernels

            for begin, end in self.mappings() - earlier:
                _kernels.guard_mapping(begin, end)
                self._resources.callback(_kernels.release_mapping, begin)

    def mappings(self) -> set[tuple[int, int]]:
        inodes = {str(part.status.st_ino).encode() for part in self._parts}
        lines = (line.split() for line in (_MAPPINGS.read_bytes().splitlines() if _MAPPINGS.exists() else ()))
        spans = (fields[0].split(b"-") for fields in lines if fields[4] in inodes and fields[1].startswith(b"r--s"))
        return {(int(begin, 16), int(end, 16)) for begin, end in spans}

    def check(self) -> None:
        for part in self._parts:
            if part.has_changed():
                raise PassFailed(
                    f"The model's file {Path(part.file.name).name} was changed while in use. Load it again. To replace "
                    "a model safely, move the new file into its place."
                )

    def close(self) -> None:
        self._resources.close()


class _Part:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.status = file, os.fstat(file.fileno())
        self._samples, self._changed = self._sample(), False

    def has_changed(self) -> bool:
        """A link, a move or a new mode moves the change time too, and `cp -p` sets the time of writing back."""
        before, self.status = self.status, os.fstat(self.file.fileno())
        self._changed |= (before.st_size, before.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)
        self._changed |= before.st_ctime_ns != self.status.st_ctime_ns and self._sample() != self._samples
        return self._changed

    def _sample(self) -> int:
        checksum = 0
        for index in range(_SAMPLES):
            self.file.seek(self.status.st_size * index // _SAMPLES)
            checksum = zlib.crc32(self.file.read(_SAMPLE_BYTES), checksum)
        return checksum
