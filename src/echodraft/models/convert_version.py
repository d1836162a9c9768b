"""The converter's version, which each converted file carries, and what a file inherits from the one it replaced."""

import re
from pathlib import Path
from typing import NamedTuple

from echodraft.util.disk_cache import cache_get, cache_put

# Raise it whenever the same checkpoint would give another file. Files of version 1 do not have the key.
VERSION = 2
VERSION_KEY = "echodraft.conversion.version"
END_TOKENS_KEY = "echodraft.tokenizer.end_tokens"  # those for which GGUF has no place, with spaces between
LONGEST_TEXT_KEY = "echodraft.embedding.longest_text"  # sentence-transformers' max_seq_length
# The entry as GGUF stores it: the key, the type of a string, its length and its digits. Looking for that takes
# milliseconds, where the gguf package takes seconds to parse a vocabulary.
_VERSION_ENTRY = re.compile(re.escape(VERSION_KEY.encode()) + rb"\x08\0\0\0([\x01-\x08])\0{7}(\d+)")
_HEADER_BYTES = 1 << 24
_KIND = "replaced-conversion-1"


class Predecessor(NamedTuple):
    """An earlier conversion with the same weights. Saved prompts and unfinished batches know the model by these."""

    identity: str
    size: int
    mtime_ns: int


def is_current(path: Path) -> bool:
    """A later version's file counts too, so that two installs which share a cache do not take turns replacing it."""
    with path.open("rb") as file:
        found = _VERSION_ENTRY.search(file.read(_HEADER_BYTES))
    if not found:
        return False
    length = ord(found[1])  # the next entry may begin with a byte that reads as a digit
    return int(found[2][:length]) >= VERSION


def predecessor_of(identity: str) -> Predecessor | None:
    """Return what the file with this hash replaced.

    This is kept outside the file, since a quantiser copies every key into a file whose weights do differ.
    """
    found = cache_get(_KIND, identity)
    return Predecessor(*found) if found else None


def record_predecessor(identity: str, predecessor: Predecessor) -> None:
    cache_put(_KIND, identity, predecessor)
