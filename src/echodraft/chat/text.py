"""Turning tokens into text as they come: whole characters only, and nothing of a stop string."""

import codecs
import re
from collections.abc import Iterable, Sequence

from echodraft.decoding.stops import outdent


class TextStream:
    def __init__(self, pieces: Sequence[bytes], stops: Sequence[str], least_indent: int) -> None:
        self._pieces = pieces
        self._stops = stops
        self._outdent = re.compile(outdent(least_indent))
        self._indent = re.compile(rf"\n[ \t]{{0,{least_indent - 1}}}\Z|\Z" if least_indent else r"\Z")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._doubtful = ""  # could be the beginning of a stop string
        self.stopped_by: str | None = None

    def add(self, tokens: Iterable[int], *, final: bool) -> str:
        """Return the text that is new and certain; at the end, all that is left."""
        if self.stopped_by:
            return ""
        text = self._doubtful + self._decoder.decode(b"".join(self._pieces[token] for token in tokens), final)
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found := found + [(line.start(), line[0]) for line in self._outdent.finditer(text)]:
            end, self.stopped_by = min(found)
            return text[:end]
        doubts = [
            *(unfinished_from(text, stop) for stop in self._stops),
            *(each.start() for each in self._indent.finditer(text)),
        ]
        safe = len(text) if final else min(doubts)
        self._doubtful = text[safe:]
        return text[:safe]


def unfinished_from(text: str, stop: str) -> int:
    """Return where the longest ending of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
