"""Turning tokens into text as they come: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Iterable, Sequence


class TextStream:
    def __init__(self, pieces: Sequence[bytes], stops: Sequence[str]) -> None:
        self._pieces = pieces
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._doubtful = ""  # could be the beginning of a stop string
        self._stopped = False

    def add(self, tokens: Iterable[int], *, final: bool) -> str:
        """Return the text that is new and certain; at the end, all that is left."""
        if self._stopped:
            return ""
        text = self._doubtful + self._decoder.decode(b"".join(self._pieces[token] for token in tokens), final)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._stopped = True
            return text[: min(found)]
        safe = len(text) if final else min((unfinished_from(text, stop) for stop in self._stops), default=len(text))
        self._doubtful = text[safe:]
        return text[:safe]


def unfinished_from(text: str, stop: str) -> int:
    """Return where the longest ending of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
