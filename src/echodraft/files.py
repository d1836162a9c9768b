"""Reading text as people save it, and writing files so that a crash loses nothing."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from echodraft.errors import EchodraftError

PathLike = str | os.PathLike[str]

_ABANDONED_AFTER_S = 24 * 3600
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def cache_folder() -> Path:
    """Return where converted models and measurements are kept. None of it is a user's text."""
    import platformdirs

    return Path(os.environ.get("ECHODRAFT_CACHE") or platformdirs.user_cache_path("echodraft"))


def encoding_of(head: bytes) -> str:
    """Name the Unicode encoding of a file from its first bytes."""
    import chardet

    return (chardet.detect(head, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8").lower()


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


def as_text(name: object) -> str:
    """Spell a name so that it can be saved, even if its bytes are not UTF-8."""
    return str(name).encode(errors="backslashreplace").decode()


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
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        _remove_abandoned(target)
        scratch.touch(mode, exist_ok=False)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise EchodraftError(f"Cannot write {path}: {error.strerror or error}. Nothing was changed.") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _remove_abandoned(target: Path) -> None:
    """Remove what killed writers left. A recent scratch file may belong to a writer that is still at work."""
    for scratch in target.parent.glob(f".{escape(target.name)}.????????.part"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_S:
                scratch.unlink()
