"""Small results kept between runs. A lost one is only computed again, so failures here are not errors."""

import hashlib
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from echodraft.util.errors import EchodraftError
from echodraft.util.paths import cache_folder
from echodraft.util.writing import replacing


def cache_get(kind: str, key: str) -> Any:
    """Return the stored value, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        checksum, _, text = _path(kind, key).read_bytes().partition(b"\n")
        if int(checksum) == zlib.crc32(text):
            return json.loads(text)
    return None


def cache_put(kind: str, key: str, value: object) -> None:
    path = _path(kind, key)
    text = json.dumps(value, separators=(",", ":")).encode()
    with suppress(OSError, EchodraftError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(b"%d\n%s" % (zlib.crc32(text), text))


def _path(kind: str, key: str) -> Path:
    return cache_folder() / kind / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.txt"
