"""Locks on files, between processes. A lock ends with its process, however that ends."""

import sys
import time
from contextlib import ExitStack, suppress
from enum import Enum, auto
from pathlib import Path

_POLL_S = 0.05


class Lock(Enum):
    ACQUIRED = auto()
    BUSY = auto()  # another holds it
    UNSUPPORTED = auto()  # the file system has no locks


def try_lock(path: Path, stack: ExitStack) -> Lock:
    """Lock a file that exists, until `stack` closes."""
    if sys.platform == "win32":  # there a lock would keep its own holder from writing or renaming the file
        return try_lock_beside(path, stack)
    return _flock(path, stack, wait_s=0)


def try_lock_beside(path: Path, stack: ExitStack, wait_s: float = 0) -> Lock:
    """Lock PATH.lock until `stack` closes. This is for a file that may be missing, or is replaced under the lock."""
    lock_file = Path(f"{path}.lock")
    if sys.platform == "win32":
        return _lock_on_windows(lock_file, stack, wait_s)
    with suppress(FileExistsError):
        lock_file.touch(exist_ok=False)
    return _flock(lock_file, stack, wait_s)


def _flock(path: Path, stack: ExitStack, wait_s: float) -> Lock:
    import fcntl

    file = stack.enter_context(path.open("rb+"))
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return Lock.ACQUIRED
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return Lock.BUSY
        except OSError:
            return Lock.UNSUPPORTED
        time.sleep(_POLL_S)


def _lock_on_windows(path: Path, stack: ExitStack, wait_s: float) -> Lock:
    import filelock

    try:
        stack.enter_context(filelock.FileLock(path, timeout=wait_s, thread_local=False))
    except filelock.Timeout:
        return Lock.BUSY
    except OSError:
        return Lock.UNSUPPORTED
    return Lock.ACQUIRED
