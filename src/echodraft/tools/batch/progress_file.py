"""OUTPUT.progress: how far a run has got, and which row it is about to write."""

import os
from typing import BinaryIO, Literal

from pydantic import BaseModel

from echodraft.util.writing import write_all

_HEADER_BYTES = 512  # one sector, so that a write which replaces the header cannot be torn


class Progress(BaseModel):
    """Version 1 has another hash for `run`, no context, and no pending row."""

    echodraft_batch: Literal[1, 2] = 2
    run: str  # a hash of the input, the model and the settings
    n_ctx: int = 0
    n_ctx_given: bool = False  # otherwise it follows the free memory, and may differ under the same command
    rows: int = 0
    failed: int = 0
    cut: int = 0
    context_full: int = 0  # rows that the context was too short for
    length: int = 0  # of the output, up to the end of these rows
    checksum: int = 0
    # Of the last files that were made from the output, in a format that cannot be added to. They may be replaced.
    exported_checksums: list[int] = []


class ProgressFile:
    """One line of JSON, padded to a fixed size, and then the bytes of the pending row."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self) -> tuple[Progress, bytes]:
        self._file.seek(0)
        header, _, pending = self._file.read().partition(b"\n")
        return Progress.model_validate_json(header), pending

    def write(self, progress: Progress, pending: bytes = b"") -> None:
        header = progress.model_dump_json().encode().ljust(_HEADER_BYTES - 1) + b"\n"
        self._file.seek(0)
        write_all(self._file, header + pending)
        self._file.truncate()
        if pending:  # it must be on disk before the output has any of it
            os.fsync(self._file.fileno())

    def clear(self) -> None:
        self._file.truncate(0)
