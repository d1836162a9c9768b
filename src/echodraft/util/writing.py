"""Writing files so that a crash loses nothing, and private text stays private."""

import os
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import BinaryIO

from echodraft.util.errors import EchodraftError
from echodraft.util.locks import Lock, try_lock
from echodraft.util.paths import PathLike, real_path

_ABANDONED_AFTER_S = 24 * 3600  # where files cannot be locked
_PRIVATE = 0o600


def mode_like(sources: Iterable[Path]) -> int:
    """Return the mode for a file that shows what is in `sources`: private, unless everyone may read them all."""
    return 0o666 if all(map(_is_public, sources)) else _PRIVATE


def _is_public(source: Path) -> bool:
    """A pipe is private, and so is a file under a folder that others cannot enter."""
    if source == Path("-") or not source.is_file():
        return False
    real = real_path(source)
    if not real.stat().st_mode & stat.S_IROTH:
        return False
    return all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)


def check_writable(path: PathLike) -> None:
    """Fail now, and not after the work, if `path` cannot be written."""
    target = real_path(path) if Path(path).is_symlink() else Path(path)
    if target.is_dir():
        raise EchodraftError(f"Cannot write {path}: it is a folder.")
    if not target.parent.is_dir():
        raise EchodraftError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise EchodraftError(f"Cannot write {path}: the folder {target.parent} is read-only.")


@contextmanager
def replacing(path: PathLike, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` only once it is whole and on disk.

    A file that exists keeps its permissions, unless they would show a private content to everyone.
    """
    target = real_path(path)
    if target.exists() and not target.is_file():
        raise EchodraftError(f"Cannot write {path}: it is not a regular file.")
    try:
        remove_abandoned(target.parent, escape(target.name))
        with _scratch_for(target, mode) as scratch:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                former_mode = stat.S_IMODE(target.stat().st_mode)
                if mode & stat.S_IROTH or not former_mode & stat.S_IROTH:
                    scratch.chmod(former_mode)
            scratch.replace(target)
    except OSError as error:
        raise EchodraftError(f"Cannot write {path}: {error.strerror or error}. Nothing was changed.") from None


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a file for the work of making `path`. It is removed at the end or, after a kill, by the next writer."""
    with _scratch_for(real_path(path), _PRIVATE) as scratch:
        yield scratch


def write_text(path: PathLike, text: str, mode: int = _PRIVATE) -> None:
    with replacing(path, mode) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_all(file: BinaryIO, data: bytes) -> None:
    """An unbuffered file may take only a part at a time."""
    left = memoryview(data)
    while left:
        left = left[file.write(left) :]


def remove_abandoned(folder: Path, pattern: str) -> int:
    """Remove the scratch files that killed writers left, for targets that match `pattern`.

    Returns the bytes in the other scratch files, whose writers are still at work.
    """
    live = 0
    for scratch in folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.part"):
        with suppress(OSError), ExitStack() as stack:
            status = scratch.stat()
            lock = try_lock(scratch, stack)
            is_old = time.time() - status.st_mtime > _ABANDONED_AFTER_S
            if lock is Lock.ACQUIRED or (lock is Lock.UNSUPPORTED and is_old):
                scratch.unlink()
            else:
                live += status.st_size
    return live


def scratch_name(target: Path) -> Path:
    """Return a new name beside `target`, of the form that `remove_abandoned` knows."""
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")


@contextmanager
def _scratch_for(target: Path, mode: int) -> Iterator[Path]:
    """Yield a new file, locked to show that its writer lives."""
    with ExitStack() as stack:
        while True:
            scratch = scratch_name(target)
            scratch.touch(mode, exist_ok=False)
            with suppress(FileNotFoundError):  # until it is locked, another process may take it for abandoned
                if try_lock(scratch, stack) is not Lock.BUSY and scratch.exists():
                    break
        try:
            yield scratch
        finally:
            with suppress(OSError):
                scratch.unlink()
