"""Measurements kept between runs. Losing one only means measuring again, so failures here are not errors."""

import hashlib
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from echodraft.util.errors import EchodraftError
from echodraft.util.files import cache_folder, replacing


def recall(kind: str, identity: str) -> Any:
    """Return what was remembered, or None if there is nothing or it has been damaged."""
    with suppress(OSError, ValueError):
        checksum, _, text = _path(kind, identity).read_bytes().partition(b"\n")
        if int(checksum) == zlib.crc32(text):
            return json.loads(text)
    return None


def remember(kind: str, identity: str, value: object) -> None:
    path, text = _path(kind, identity), json.dumps(value, separators=(",", ":")).encode()
    with suppress(OSError, EchodraftError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(b"%d\n%s" % (zlib.crc32(text), text))


def _path(kind: str, identity: str) -> Path:
    return cache_folder() / kind / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.txt"
