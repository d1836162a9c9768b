"""Noticing a stop string on the very token that completes it."""

from collections.abc import Sequence


class Stops:
    def __init__(self, pieces: Sequence[bytes], stops: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._stops = stops
        self._longest = max(map(len, stops))
        self._recent = b""

    def completed_by(self, token: int) -> bool:
        self._recent = self._recent[-self._longest :] + self._pieces[token]
        return any(stop in self._recent for stop in self._stops)
