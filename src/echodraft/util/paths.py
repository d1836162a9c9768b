"""Paths, and the names of files as text."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from echodraft.util.errors import EchodraftError

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    """Return where converted models, measurements and heads are kept. Only `learn -f` puts a user's text there."""
    import platformdirs

    return Path(os.environ.get("ECHODRAFT_CACHE") or platformdirs.user_cache_path("echodraft"))


def real_path(path: PathLike) -> Path:
    """Follow symbolic links to a file that need not exist yet. `Path.resolve` treats a loop differently by version."""
    try:
        Path(path).stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise EchodraftError(f"{path} is a loop of symbolic links.") from None
    return Path(os.path.realpath(path))


def storable_text(name: object) -> str:
    """Spell a name so that it can be saved, even if its bytes are not UTF-8."""
    return as_utf8(str(name)).encode(errors="backslashreplace").decode()


def as_utf8(text: str) -> str:
    """Read as UTF-8 the bytes of an argument or a file name that an ASCII locale could not decode."""
    with suppress(UnicodeError):
        return text.encode(errors="surrogateescape").decode()
    return text
