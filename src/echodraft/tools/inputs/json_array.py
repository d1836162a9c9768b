"""Streaming the rows of one JSON array, each as it is written."""

import json
import re
from collections.abc import Iterable, Iterator

from echodraft.tools.inputs.json_rows import JsonRow, json_rows
from echodraft.util.errors import EchodraftError


def array_rows(pieces: Iterable[str], name: str) -> Iterator[JsonRow]:
    """The text must begin with its bracket. Bad JSON is an error, since the end of its row is not known."""
    text = _Unread(pieces)
    text.skip_space()
    text.take(1)
    while text.skip_space() != "]":
        line = text.line
        try:
            written = text.take_value()
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deeply nested")
            raise EchodraftError(f"{name}, line {line}: not valid JSON, or cut off ({cause}).") from None
        one_line = re.sub(r"[\r\n][ \t\r\n]*", "", written)  # no string has a line end as it is
        yield next(json_rows([one_line]))._replace(line=line)
        if text.skip_space() == ",":
            text.take(1)
    text.take(1)
    if text.skip_space():
        raise EchodraftError(f"{name}, line {text.line}: there is more after the array.")


class _Unread:
    """What is left of a text that comes in pieces."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces, self._text, self.line = iter(pieces), "", 1
        self._decoder = json.JSONDecoder(parse_int=str)  # Python limits an int's digits

    def skip_space(self) -> str:
        """Return the next character, or nothing at the end."""
        while True:
            self.take(len(self._text) - len(self._text.lstrip()))
            if self._text or not self._read_more():
                return self._text[:1]

    def take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        self.line += taken.count("\n")
        return taken

    def take_value(self) -> str:
        while True:
            try:
                end = self._decoder.raw_decode(self._text)[1]
            except ValueError:
                if self._read_more():
                    continue
                raise
            if end < len(self._text) or not self._read_more():  # a number may go on in the next piece
                return self.take(end)

    def _read_more(self) -> bool:
        """The text at least doubles, so that a long value is not parsed again for each of its lines."""
        more: list[str] = []
        size = 0
        for piece in self._pieces:
            more.append(piece)
            size += len(piece)
            if size > len(self._text):
                break
        self._text += "".join(more)
        return bool(more)
