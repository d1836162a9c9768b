"""Reading text as people save it, and writing files so that a crash loses nothing."""

import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from itertools import islice
from pathlib import Path

from echodraft.errors import EchodraftError
from echodraft.progress import warn_once

PathLike = str | os.PathLike[str]

_ABANDONED_AFTER_S = 24 * 3600  # where files cannot be locked
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_FIRST_LINES = 20


def cache_folder() -> Path:
    """Return where converted models and measurements are kept. None of it is a user's text."""
    import platformdirs

    return Path(os.environ.get("ECHODRAFT_CACHE") or platformdirs.user_cache_path("echodraft"))


def encoding_of(data: bytes, *, windows: bool = False) -> str:
    """Name the encoding of a text: one of Unicode's or, with `windows`, Windows-1252, which is what Excel saves."""
    import chardet

    found = chardet.detect(data, include_encodings=_UNICODE + ("cp1252",) * windows, no_match_encoding="utf-8")
    return (found["encoding"] or "utf-8").lower()


def read_text(path: PathLike) -> str:
    """Read a Unicode text file, or standard input for "-", with its line ends as they are."""
    name = "Standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return data.decode(encoding_of(data))
    except OSError as error:
        raise EchodraftError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise EchodraftError(
            f"{name} is not valid {error.encoding.upper()} text (line {line:,}). Save it as UTF-8."
        ) from None


def file_encoding(path: Path) -> str:
    """Name a file's encoding without holding all of it. Only its start and its lines beyond ASCII can tell."""
    try:
        with path.open("rb") as file:
            telling = (line for number, line in enumerate(file) if number < _FIRST_LINES or not line.isascii())
            encoding = encoding_of(b"".join(islice(telling, 20 * _FIRST_LINES)), windows=True)
    except OSError as error:
        raise EchodraftError(f"Cannot read {path}: {error.strerror}.") from None
    if not encoding.startswith("utf"):
        warn_once(f"{as_text(path)} is not Unicode, so it is read as Windows-1252. If that is wrong, save it as UTF-8.")
    return encoding


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Stream a file's lines, with line feeds for their ends."""
    try:
        with path.open(encoding=encoding) as file:
            yield from file
    except UnicodeError:
        raise EchodraftError(f"{path} is not valid {encoding.upper()} text throughout. Save it as UTF-8.") from None


def read_filled(path: PathLike) -> str:
    """Read text that the work cannot do without. A shell empties the file in `-f notes.txt > notes.txt`."""
    if not (text := read_text(path)).strip():
        raise EchodraftError(f"{'Standard input' if path == '-' else path} is empty.")
    return text


def as_text(name: object) -> str:
    """Spell a name so that it can be saved, even if its bytes are not UTF-8."""
    return as_utf8(str(name)).encode(errors="backslashreplace").decode()


def as_utf8(text: str) -> str:
    """Read as UTF-8 the bytes of an argument or a file name that an ASCII locale could not decode."""
    with suppress(UnicodeError):
        return text.encode(errors="surrogateescape").decode()
    return text


def mode_like(sources: Iterable[Path]) -> int:
    """Return the mode for a file that shows what is in `sources`: private, unless everyone may read them all."""
    private = any(source.is_file() and not source.stat().st_mode & stat.S_IROTH for source in sources)
    return 0o600 if private else 0o666


def check_writable(path: PathLike) -> None:
    """Fail now, and not after the work, if `path` cannot be written."""
    target = Path(path)
    if target.is_dir():
        raise EchodraftError(f"Cannot write {path}: it is a folder.")
    if not target.parent.is_dir():
        raise EchodraftError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise EchodraftError(f"Cannot write {path}: the folder {target.parent} is read-only.")


@contextmanager
def replacing(path: PathLike, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` only once it is whole and on disk."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise EchodraftError(f"Cannot write {path}: it is not a regular file.")
    try:
        remove_abandoned(target.parent, escape(target.name))
        with _scratch_for(target, mode) as scratch:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, scratch)
            scratch.replace(target)
    except OSError as error:
        raise EchodraftError(f"Cannot write {path}: {error.strerror or error}. Nothing was changed.") from None


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove_abandoned(folder: Path, pattern: str) -> int:
    """Remove the scratch files that killed writers left, for targets that match `pattern`.

    Returns the bytes in the other scratch files, whose writers are still at work.
    """
    live = 0
    for scratch in folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.part"):
        with suppress(OSError), ExitStack() as stack:
            status = scratch.stat()
            locked = try_lock(scratch, stack)
            if locked or (locked is None and time.time() - status.st_mtime > _ABANDONED_AFTER_S):
                scratch.unlink()
            else:
                live += status.st_size
    return live


@contextmanager
def _scratch_for(target: Path, mode: int) -> Iterator[Path]:
    """Yield a new file, locked to show that its writer lives. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        while True:
            scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
            scratch.touch(mode, exist_ok=False)
            with suppress(FileNotFoundError):  # until it is locked, another process may take it for abandoned
                if try_lock(scratch, stack) is not False and scratch.exists():
                    break
        try:
            yield scratch
        finally:
            with suppress(OSError):
                scratch.unlink()


def try_lock(path: Path, stack: ExitStack) -> bool | None:
    """Lock a file until `stack` closes. Returns False if another holds the lock, and None if there are no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    file = stack.enter_context(path.open("rb+"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
