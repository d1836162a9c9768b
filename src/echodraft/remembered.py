"""Measurements kept between runs. Losing one only means measuring again, so failures here are not errors."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from echodraft.errors import EchodraftError
from echodraft.files import cache_folder, write_text


def recall(kind: str, identity: str) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(_path(kind, identity).read_bytes())
    return None


def remember(kind: str, identity: str, value: object) -> None:
    path = _path(kind, identity)
    with suppress(OSError, EchodraftError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(value))


def _path(kind: str, identity: str) -> Path:
    return cache_folder() / kind / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
