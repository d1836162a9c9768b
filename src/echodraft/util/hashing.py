"""Hashing files."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_BLOCK_BYTES = 1 << 22
_SAMPLES = 256
_SAMPLE_BYTES = 512


def file_sha256(path: Path, start: int = 0, end: int | None = None) -> "hashlib._Hash":
    """Hash a file, or a range of its bytes. The caller may add more to the hash."""
    digest = hashlib.sha256()
    for block in _blocks(path, start, end):
        digest.update(block)
    return digest


def file_crc32(path: Path, end: int) -> int:
    checksum = 0
    for block in _blocks(path, 0, end):
        checksum = zlib.crc32(block, checksum)
    return checksum


def sampled_sha256(file: BinaryIO) -> str:
    """Hash small samples from all over an open file, which is quick whatever its size."""
    size = os.fstat(file.fileno()).st_size
    digest = hashlib.sha256()
    for index in range(_SAMPLES):
        file.seek(size * index // _SAMPLES)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _blocks(path: Path, start: int, end: int | None) -> Iterator[bytes]:
    with path.open("rb") as file:
        if end is None:
            end = os.fstat(file.fileno()).st_size
        file.seek(start)
        for position in range(start, end, _BLOCK_BYTES):
            yield file.read(min(_BLOCK_BYTES, end - position))
