"""Naming a model by its content, since a path, a size and a time can all be the same for two models."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from echodraft.models.convert_version import predecessor_of
from echodraft.models.splits import parts_of
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.errors import EchodraftError
from echodraft.util.hashing import file_sha256, sampled_sha256
from echodraft.util.progress import logger

_KIND = "content-1"
_BLOCK_BYTES = 1 << 22  # hashed side by side; saved files hold the result, so it cannot change
_SLOW_BYTES = 1 << 30
# File times are coarse, so a second write this soon after the first may leave them as they were.
_SETTLED_AFTER_S = 2

Stamp = tuple[str, int, int]


def file_stamp(path: Path) -> Stamp:
    """Return a file's path, size and time, which are good enough to name what can be measured again."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def settled_version(path: Path) -> tuple[int, ...] | None:
    """Return what any write to a file would change, or None if it was written too lately for that to be sure."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if _is_settled(status) else None


def content_identity(path: Path) -> str:
    """Hash every byte of a GGUF model, in all its parts. A file is read whole only once, until it changes."""
    identity = files_identity(parts_of(path))
    # A model that was converted again to the same weights keeps its name, so that what was saved with it stays good.
    predecessor = predecessor_of(identity)
    return predecessor.identity if predecessor else identity


def files_identity(paths: Sequence[Path]) -> str:
    try:
        return hashlib.sha256("".join(map(_file_digest, paths)).encode()).hexdigest()
    except OSError as error:
        raise EchodraftError(f"Cannot read the model {error.filename or paths[0]}: {error.strerror}.") from None


def _file_digest(path: Path) -> str:
    status = path.stat()
    key = _version_key(path)
    known = cache_get(_KIND, key)
    if isinstance(known, str):
        return known
    if status.st_size > _SLOW_BYTES:
        logger.info(f"Hashing {path.name}, to tell it from other models (once for each model)...")
    settled = _is_settled(status)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # hashlib releases the GIL
        blocks = pool.map(partial(_block_digest, path), range(0, status.st_size, _BLOCK_BYTES))
        digest = hashlib.sha256(b"".join(blocks)).hexdigest()
    if settled and _version_key(path) == key:
        cache_put(_KIND, key, digest)
    return digest


def _is_settled(status: os.stat_result) -> bool:
    return abs(time.time() - status.st_ctime) > _SETTLED_AFTER_S


def _block_digest(path: Path, start: int) -> bytes:
    return file_sha256(path, start, start + _BLOCK_BYTES).digest()


def _version_key(path: Path) -> str:
    """Name this version of a file cheaply.

    Every write moves the change time, which programs cannot set back. Read-only images have no real change time, so
    samples from all over the file count too.
    """
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        samples = sampled_sha256(file)
    times = status.st_mtime_ns, status.st_ctime_ns
    return repr((status.st_dev, status.st_ino, status.st_size, times, samples))
