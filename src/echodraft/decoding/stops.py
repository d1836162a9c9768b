"""Noticing on the very token that the output has come to an end that was asked for."""

import math
import re
from collections.abc import Sequence


def outdent(least_indent: int) -> str:
    """Return a pattern for the start of a line that is indented less. It matches nothing if that cannot be."""
    return rf"\n[ \t]{{0,{least_indent - 1}}}[^ \t\r\n]" if least_indent else "(?!)"


class Stops:
    def __init__(
        self, pieces: Sequence[bytes], stops: Sequence[bytes], least_indent: int, line_deadline_s: float | None
    ) -> None:
        self._pieces = pieces
        self._stops = stops
        self._outdent = re.compile(outdent(least_indent).encode())
        self._line_deadline_s = line_deadline_s or math.inf
        self._longest = max([least_indent + 1, *map(len, stops)])
        self._recent = b""

    def completed_by(self, token: int, decode_s: float) -> bool:
        self._recent = self._recent[-self._longest :] + (piece := self._pieces[token])
        late = decode_s > self._line_deadline_s and b"\n" in piece
        return late or any(stop in self._recent for stop in self._stops) or bool(self._outdent.search(self._recent))
