"""Turning tokens into text as they come: whole characters only, and nothing of a stop string."""

import codecs
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from echodraft.chat.formats.definition import Format
from echodraft.chat.parsing.answer_splitter import AnswerSplitter
from echodraft.util.errors import EchodraftError, check_text


@dataclass(frozen=True)
class StopRules:
    """Where a request wants its output to end, beside the end token and the length limit."""

    strings: Sequence[str] = ()
    in_reasoning: bool = False  # whether the strings end parsed reasoning too, as when it is shown as text
    least_indent: int = 0  # the output ends before a line that is indented less
    line_deadline_s: float | None = None  # once decoding has taken this long, the output ends with its line

    def __post_init__(self) -> None:
        for stop in self.strings:
            check_text("stop", stop)
            if not stop:
                raise EchodraftError("stop holds an empty string, which would end every output at once.")

    @property
    def can_stop(self) -> bool:
        return bool(self.strings or self.least_indent or self.line_deadline_s)


class TextStream:
    """Given the `format` of a parsed output, it stops only within the answer, unless the rules say otherwise.

    `prompt` is the prompt's end, which may have opened the reasoning.
    """

    def __init__(self, pieces: Sequence[bytes], rules: StopRules, format: Format | None, prompt: str) -> None:
        if rules.in_reasoning:
            format = None
        stops = rules.strings
        self._pieces = pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._splitter = AnswerSplitter(format, prompt) if format and stops else None
        # A stop string that spells the end of the reasoning is meant for that place.
        closers = [closer for _, closer in format.reasoning] if format else []
        at_closer = [stop for stop in stops if any(closer in stop for closer in closers)]
        self._in_output = _StopFinder(at_closer, 0) if at_closer else None
        self._in_answer = _StopFinder(stops, rules.least_indent)
        self.stopped_by: str | None = None

    def add(self, tokens: Iterable[int], *, final: bool) -> str:
        """Return the text that is new and certain; at the end, all that is left."""
        if self.stopped_by:
            return ""
        text = self._decoder.decode(b"".join(self._pieces[token] for token in tokens), final)
        if self._in_output:
            text = self._in_output.add(text, final=final)
            self.stopped_by = self._in_output.found
            final = final or self.stopped_by is not None
        text = self._up_to_stop_in_answer(text, final)
        self.stopped_by = self._in_answer.found or self.stopped_by
        return text

    def _up_to_stop_in_answer(self, text: str, final: bool) -> str:
        finder = self._in_answer
        if not self._splitter:
            return finder.add(text, final=final)
        certain = ""
        for segment in self._splitter.split(text, final=final):
            if segment.is_answer:
                certain += finder.add(segment.text, final=False)
            else:
                certain += finder.add("", final=True) + segment.text
            if finder.found:
                return certain
        return certain + finder.add("", final=final)


class StopDetector:
    """Tells the decoding loop, on the very token, that the output has come to an end that was asked for."""

    def __init__(self, stream: TextStream, pieces: Sequence[bytes], line_deadline_s: float | None) -> None:
        """The `stream` must be its own, since the reader's may lag behind the loop."""
        self._stream, self._pieces, self._line_deadline_s = stream, pieces, line_deadline_s

    def completed_by(self, token: int, decode_s: float) -> bool:
        if self._line_deadline_s and decode_s > self._line_deadline_s and b"\n" in self._pieces[token]:
            return True
        self._stream.add([token], final=False)
        return self._stream.stopped_by is not None


class _StopFinder:
    """Passes text on up to a stop string, or up to a line that is indented less than `least_indent`."""

    def __init__(self, stops: Sequence[str], least_indent: int) -> None:
        self._stops = stops
        short_indent = rf"\n[ \t]{{0,{least_indent - 1}}}" if least_indent else "(?!)"
        self._outdented_line = re.compile(rf"{short_indent}[^ \t\r\n]")
        self._unfinished_indent = re.compile(rf"{short_indent}\Z")
        self._held = ""  # text that could be the beginning of either
        self.found: str | None = None

    def add(self, text: str, *, final: bool) -> str:
        text = self._held + text
        self._held = ""
        ends = [(text.index(stop), stop) for stop in self._stops if stop in text]
        ends += [(line.start(), line[0]) for line in self._outdented_line.finditer(text)]
        if ends:
            end, self.found = min(ends)
            return text[:end]
        if final:
            return text
        possible_starts = [unfinished_from(text, stop) for stop in self._stops]
        possible_starts += [indent.start() for indent in self._unfinished_indent.finditer(text)]
        certain = min(possible_starts, default=len(text))
        self._held = text[certain:]
        return text[:certain]


def unfinished_from(text: str, stop: str) -> int:
    """Return the index from which `text` is an unfinished `stop`, or its length if it does not end with one."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
