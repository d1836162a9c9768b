"""Reading text that arrives in pieces as if it were all there.

Readers are generators, which yield when they cannot decide without more text. So a result never depends on the pieces.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from echodraft.chat.text import unfinished_from

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")
_LONGEST_FIELD = 512  # characters of a name or a key


class Malformed(Exception):
    """What began like a call is none, or was cut off."""


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.taken: list[str] = []  # since it was last cleared

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        self.taken.append(text)
        return text

    def peek(self, count: int = 1) -> Reading[str]:
        while len(self.unread) < count and not self.ended:
            yield
        return self.unread[:count]

    def upcoming(self, markers: Sequence[str]) -> Reading[str]:
        """Return the longest marker that comes next, or "". It stays unread."""
        while not self.ended and any(m.startswith(self.unread) and m != self.unread for m in markers):
            yield
        return max((marker for marker in markers if self.unread.startswith(marker)), key=len, default="")

    def skip(self, *markers: str) -> Reading[str]:
        marker = yield from self.upcoming(markers)
        return self.take(len(marker))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take the longest run that matches."""
        parts = []
        while True:
            found = characters.match(self.unread)
            parts.append(self.take(found.end() if found else 0))
            if self.unread or self.ended:
                return "".join(parts)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to the first marker, and return that unread; or "" at the end."""
        while True:
            found = _any_of(markers).search(self.unread)
            sure = len(self.unread)
            if not self.ended:
                sure = min((unfinished_from(self.unread, marker) for marker in markers), default=sure)
            if found and found.start() < sure:
                sink(self.take(found.start()))
                return found[0]
            sink(self.take(sure))
            if self.ended:
                return ""
            yield

    def field(self, ends: tuple[str, ...]) -> Reading[tuple[str, str]]:
        """Read something short, and return it with the marker that ends it, which stays unread."""
        while not (end := _any_of(ends).search(self.unread[:_LONGEST_FIELD])):
            if self.ended or len(self.unread) >= _LONGEST_FIELD:
                raise Malformed
            yield
        return self.take(end.start()), end[0]


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
