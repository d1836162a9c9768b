"""Giving a user's file a new content, and changing nothing else about it."""

import os
import stat
import sys
from contextlib import suppress
from glob import escape
from io import FileIO
from pathlib import Path

from echodraft.util.errors import EchodraftError
from echodraft.util.paths import real_path
from echodraft.util.writing import remove_abandoned, scratch_name, write_all


def overwrite(path: Path, old: bytes, new: bytes) -> None:
    """Write `new` if the file still holds `old`.

    Renaming a new file over it is proof against a crash, but would split hard links and drop extended attributes,
    access lists and the owner. Where any of those is at stake, or cannot be seen, the file is written in place.
    """
    target = real_path(path)
    try:
        if not target.is_file() or target.read_bytes() != old:
            raise EchodraftError("it changed while the model was at work, so it was left alone.")
        remove_abandoned(target.parent, escape(target.name))
        if not _replace(target, new):
            _write_in_place(target, old, new)
    except OSError as error:
        raise EchodraftError(f"it cannot be written ({error.strerror or error}), so it was left alone.") from None


def _replace(target: Path, data: bytes) -> bool:
    """Replace the file if a new one can be just like it. That has no name until it is whole, so a kill leaves none."""
    if sys.platform != "linux":
        return False
    status = target.stat()
    if status.st_nlink > 1:
        return False
    try:
        file = FileIO(os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o600), "w")
    except OSError:  # the folder is read-only, or its file system has no such files
        return False
    with file:
        _write_to_disk(file, data)
        nameless = Path(f"/proc/self/fd/{file.fileno()}")
        scratch = scratch_name(target)
        try:
            os.fchown(file.fileno(), status.st_uid, status.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
            if _attributes(nameless) != _attributes(target):
                return False
            # Without a descriptor, Python calls link(2), which does not follow the link in /proc.
            os.link(nameless, scratch, src_dir_fd=file.fileno(), follow_symlinks=True)
            scratch.replace(target)
        except OSError:  # another user owns it, or it is a mount point
            return False
        finally:
            with suppress(OSError):
                scratch.unlink()
    return True


def _attributes(path: Path) -> dict[str, bytes]:
    assert sys.platform == "linux"
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def _write_in_place(target: Path, old: bytes, new: bytes) -> None:
    with FileIO(target, "r+") as file:
        try:
            _write_to_disk(file, new)
        except BaseException:  # a full disk, or Ctrl-C
            _restore(file, target, old)
            raise


def _restore(file: FileIO, target: Path, old: bytes) -> None:
    try:
        file.seek(0)
        _write_to_disk(file, old)
    except OSError as error:
        if target.read_bytes() != old:
            raise EchodraftError(f"writing failed midway ({error.strerror}), so it may be damaged.") from None


def _write_to_disk(file: FileIO, data: bytes) -> None:
    write_all(file, data)
    file.truncate()
    os.fsync(file.fileno())
