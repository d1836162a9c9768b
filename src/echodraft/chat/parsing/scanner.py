"""Reading text that arrives in pieces as if it were all there.

Readers are generators, which yield when they cannot decide without more text. So a result never depends on the pieces.
No step copies or searches more than it takes, plus a short lookahead, so the time is linear in the text.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from echodraft.decoding.generation import FinishReason

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")
LONGEST_FIELD = 512  # characters of a name or a key


class Malformed(Exception):
    """What began like a call is none, or was cut off."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.finish_reason: FinishReason | None = None  # why the text ended, if that is known
        self._text, self._at = "", 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, finish_reason: FinishReason | None) -> None:
        self.ended, self.finish_reason = True, finish_reason

    @property
    def unread(self) -> int:
        return len(self._text) - self._at

    @property
    def maybe_cut_off(self) -> bool:
        return self.ended and self.finish_reason != "stop"

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._taken.append(text)
        self._at += len(text)
        return text

    def take_matching(self, pattern: re.Pattern[str]) -> str:
        """Take what matches of the text that has arrived, without waiting for more."""
        found = pattern.match(self._text, self._at)
        return self.take(found.end() - self._at if found else 0)

    def mark(self) -> int:
        """Return this place, for `taken` and `rewind`."""
        return len(self._taken)

    def taken(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.taken(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def peek(self, count: int = 1) -> Parsing[str]:
        while self.unread < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def upcoming(self, *markers: str) -> Parsing[str]:
        """Return the longest marker that comes next, or "". It stays unread."""
        known = _compiled(markers)
        while not self.ended and self._text[self._at : self._at + known.longest] in known.beginnings:
            yield
        found = known.pattern.match(self._text, self._at)
        return found[0] if found else ""

    def skip(self, *markers: str) -> Parsing[str]:
        marker = yield from self.upcoming(*markers)
        return self.take(len(marker))

    def token(self, *markers: str) -> Parsing[str]:
        """Skip white space, and then one of the markers if it is there."""
        yield from self.spaces()
        return (yield from self.skip(*markers))

    def run(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Take the longest run that matches."""
        mark = self.mark()
        while True:
            self.take_matching(characters)
            if self.unread or self.ended:
                return self.taken(mark)
            yield

    def spaces(self) -> Parsing[str]:
        return self.run(_SPACES)

    def until(self, markers: tuple[str, ...], sink: Sink | None = None) -> Parsing[str]:
        """Pass text to `sink` up to the first marker, and return that unread; or "" at the end."""
        known = _compiled(markers)
        while True:
            text = self._text
            found = known.pattern.search(text, self._at)
            stop = found.start() if found else len(text)
            # A marker that the next piece completes could start earlier than the one found, or be longer.
            places = () if self.ended else range(max(self._at, len(text) - known.longest), stop + 1)
            unfinished = next((at for at in places if text[at:] in known.beginnings), None)
            if unfinished is not None:
                stop = unfinished
            certain = self.take(stop - self._at)
            if certain and sink:
                sink(certain)
            if found and unfinished is None:
                return found[0]
            if self.ended:
                return ""
            yield

    def field(self, ends: tuple[str, ...]) -> Parsing[tuple[str, str]]:
        """Read something short, and return it with the marker that ends it, which stays unread."""
        pattern = _compiled(ends).pattern
        while True:
            end = pattern.search(self._text, self._at, self._at + LONGEST_FIELD)
            if end:
                return self.take(end.start() - self._at), end[0]
            if self.ended or self.unread >= LONGEST_FIELD:
                raise Malformed
            yield


def rewritten(text: str, read: Callable[[Scanner, Sink], Parsing[None]]) -> str:
    """Return what a reader writes for a whole text, all of which it must take."""
    scanner, parts = Scanner(), list[str]()
    scanner.feed(text.strip())
    scanner.end("stop")
    next(read(scanner, parts.append), None)
    if scanner.unread:
        raise Malformed
    return "".join(parts)


class _Markers:
    def __init__(self, markers: tuple[str, ...]) -> None:
        self.pattern = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        self.longest = max(map(len, markers), default=0)
        self.beginnings = {marker[:length] for marker in markers for length in range(len(marker))}


_compiled = lru_cache(maxsize=256)(_Markers)
