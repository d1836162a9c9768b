"""A split GGUF model lies in several files, named NAME-00001-of-00003.gguf and so on."""

import re
from pathlib import Path

from echodraft.util.errors import EchodraftError

_PART = re.compile(r"(?P<name>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


def name_and_count(file: str) -> tuple[str, int]:
    """Return a file's name without its part number and suffix, and how many parts its model has."""
    part = _PART.fullmatch(file)
    return (part["name"], int(part["count"])) if part else (file.removesuffix(".gguf"), 1)


def parts_of(path: Path) -> list[Path]:
    """Return all the files of the model that `path` is a part of, in order. Raises if one is missing."""
    name, count = name_and_count(path.name)
    if count < 2:
        return [path]
    parts = [path.with_name(f"{name}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise EchodraftError(f"{path} is one of {count} parts of a model, and its folder lacks {', '.join(missing)}.")
    return parts
