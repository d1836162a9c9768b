"""Reading text as people save it, and writing files so that a crash loses nothing."""

import codecs
import errno
import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import BinaryIO, NamedTuple

from echodraft.util.errors import EchodraftError
from echodraft.util.progress import warn_once

PathLike = str | os.PathLike[str]

_ABANDONED_AFTER_S = 24 * 3600  # where files cannot be locked
_PRIVATE = 0o600


def cache_folder() -> Path:
    """Return where converted models and measurements are kept. None of it is a user's text."""
    import platformdirs

    return Path(os.environ.get("ECHODRAFT_CACHE") or platformdirs.user_cache_path("echodraft"))


class Guess(NamedTuple):
    encoding: str
    confidence: float


def guess_encoding(data: bytes) -> Guess:
    """Name the likeliest codec. ASCII counts as UTF-8, and so does binary data, which then fails to decode."""
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) or 1, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"
    if data.isascii() and not encoding.startswith("utf"):
        encoding = "utf-8"
    return Guess(encoding, found["confidence"])


def read_bytes(path: PathLike) -> bytes:
    """Read a file, or standard input for "-"."""
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise EchodraftError(f"Cannot read {_name_of(path)}: {error.strerror}.") from None


def read_text(path: PathLike) -> str:
    """Read a Unicode text file, or standard input for "-", with its line ends as they are."""
    data = read_bytes(path)
    encoding = guess_encoding(data).encoding
    try:
        return data.decode(encoding if encoding.startswith("utf") else "utf-8")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise EchodraftError(
            f"{_name_of(path)} is not valid {error.encoding.upper()} text (line {line:,}). Save it as UTF-8."
        ) from None


def _name_of(path: PathLike) -> PathLike:
    return "Standard input" if path == "-" else path


def file_encoding(path: Path, named: str | None = None) -> str:
    """Return the codec for a file that may be in a code page. `named` is the value of --encoding."""
    import chardet

    if named:
        return _named_encoding(path, named)
    data = read_bytes(path)
    encoding, confidence = guess_encoding(data)
    if encoding.startswith("utf"):
        return encoding
    if _reads_as_western(data, encoding):
        encoding = "cp1252"
    elif encoding == "cp1252" or confidence < chardet.MINIMUM_THRESHOLD:
        raise EchodraftError(
            f"{path} is not UTF-8, and its encoding is unclear. Save it as UTF-8, or name it with --encoding: "
            "cp1252 (Western), cp1250 (Central European), cp1251 (Cyrillic), gbk, or another."
        )
    warn_once(f"{as_text(path)} is read as {encoding}. If that is wrong, save it as UTF-8 or give --encoding.")
    return encoding


def _reads_as_western(data: bytes, encoding: str) -> bool:
    """A few accents give no confidence in any code page, but need no refusal: Excel saves them as Windows-1252.

    Western words never have four accented letters in a row, as those of other scripts would seem to.
    """
    same = data.decode(encoding, "replace") == data.decode("cp1252", "replace")
    return same and not re.search(rb"[\xa1-\xff]{4}", data)


def _named_encoding(path: Path, named: str) -> str:
    encoding = codec_name(named)
    try:
        with path.open("rb") as file:
            has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    except OSError as error:
        raise EchodraftError(f"Cannot read {path}: {error.strerror}.") from None
    return "utf-8-sig" if encoding == "utf-8" and has_mark else encoding


def codec_name(named: str) -> str:
    """Return Python's own name for an encoding that a user named."""
    try:
        "a".encode(named)  # unlike `lookup`, this refuses codecs that are not for text, such as base64
        return codecs.lookup(named).name
    except (LookupError, ValueError):
        raise EchodraftError(
            f"--encoding: {named!r:.40} is not a known encoding. Try utf-8, cp1252, cp1251 or gbk."
        ) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Stream a file's lines, with their ends as they are."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield from file
    except UnicodeError:
        raise wrong_encoding(path, encoding) from None


def wrong_encoding(path: Path, encoding: str) -> EchodraftError:
    return EchodraftError(
        f"{path} is not valid {encoding.upper()} text throughout. Save it as UTF-8, or name its --encoding."
    )


def read_filled(path: PathLike) -> str:
    """Read text that the work cannot do without. A shell empties the file in `-f notes.txt > notes.txt`."""
    if not (text := read_text(path)).strip():
        raise EchodraftError(f"{_name_of(path)} is empty.")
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
    return 0o666 if all(map(_is_public, sources)) else _PRIVATE


def _is_public(source: Path) -> bool:
    """A pipe is private, and so is a file under a folder that others cannot enter."""
    if source == Path("-") or not source.is_file():
        return False
    real = real_path(source)
    if not real.stat().st_mode & stat.S_IROTH:
        return False
    return all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)


def real_path(path: PathLike) -> Path:
    """Follow symbolic links to a file that need not exist yet. `Path.resolve` treats a loop differently by version."""
    try:
        Path(path).stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise EchodraftError(f"{path} is a loop of symbolic links.") from None
    return Path(os.path.realpath(path))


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
            locked = try_lock(scratch, stack)
            if locked or (locked is None and time.time() - status.st_mtime > _ABANDONED_AFTER_S):
                scratch.unlink()
            else:
                live += status.st_size
    return live


def scratch_name(target: Path) -> Path:
    """Return a new name beside `target`, of the form that `remove_abandoned` knows."""
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")


@contextmanager
def _scratch_for(target: Path, mode: int) -> Iterator[Path]:
    """Yield a new file, locked to show that its writer lives. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        while True:
            scratch = scratch_name(target)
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
        return _try_lock_beside(path, stack)
    import fcntl

    file = stack.enter_context(path.open("rb+"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _try_lock_beside(path: Path, stack: ExitStack) -> bool | None:
    """On Windows a lock would keep its own holder from writing or renaming the file, so another file bears it."""
    import filelock

    try:
        stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0, thread_local=False))
    except filelock.Timeout:
        return False
    except OSError:
        return None
    return True
