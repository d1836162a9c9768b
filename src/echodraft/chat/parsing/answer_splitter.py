"""Telling a model's answer from its reasoning, in text that stays as the model wrote it."""

from typing import NamedTuple

from echodraft.chat.formats import gpt_oss
from echodraft.chat.formats.definition import Format
from echodraft.chat.parsing.scanner import Parsing, Scanner


class Segment(NamedTuple):
    text: str
    is_answer: bool  # if not, it is reasoning, a marker or a header around that, or their white space


class AnswerSplitter:
    """The segments add up to the text. Calls are part of the answer. `prompt` is the prompt's end."""

    def __init__(self, format: Format, prompt: str) -> None:
        self._format, self._scanner = format, Scanner()
        self._segments: list[Segment] = []
        opened = format.opener_ending(prompt)
        self._parsing = self._read_messages(bool(opened)) if format.channels else self._read(opened)

    def split(self, text: str, *, final: bool) -> list[Segment]:
        """Return the segments that are new and certain; at the end, all that are left."""
        self._scanner.feed(text)
        if final:
            self._scanner.end(None)
        next(self._parsing, None)
        segments, self._segments = self._segments, []
        return segments

    def _read(self, opened: str) -> Parsing[None]:
        scanner, format = self._scanner, self._format
        spaces = yield from scanner.spaces()
        opener = yield from scanner.skip(*(opener for opener, _ in format.reasoning))
        if opener or opened:
            self._add_other(spaces + opener)
            closer = yield from scanner.until(format.closers_of(opener or opened), self._add_other)
            self._add_other(scanner.take(len(closer)))
            self._add_other((yield from scanner.spaces()))
            if format.answer_tags:
                self._add_other((yield from scanner.skip(format.answer_tags[0])))
                self._add_other((yield from scanner.spaces()))
        else:
            self._add_answer(spaces)
        yield from scanner.until((), self._add_answer)

    def _read_messages(self, in_reasoning: bool) -> Parsing[None]:
        """Read Harmony. A message with no header is the answer, or what the prompt began."""
        scanner = self._scanner
        while (yield from scanner.peek()):
            start = scanner.mark()
            yield from scanner.spaces()
            if (yield from scanner.upcoming(*gpt_oss.HEADER_OPENERS)):
                yield from scanner.until((gpt_oss.BODY, *gpt_oss.ENDS))
                yield from scanner.skip(gpt_oss.BODY)
                self._add_other(scanner.taken(start))
                in_reasoning = gpt_oss.ANALYSIS in scanner.taken(start)
            else:
                scanner.rewind(start)
            end = yield from scanner.until(gpt_oss.ENDS, self._add_other if in_reasoning else self._add_answer)
            self._add_other(scanner.take(len(end)))

    def _add_answer(self, text: str) -> None:
        self._segments.append(Segment(text, is_answer=True))

    def _add_other(self, text: str) -> None:
        self._segments.append(Segment(text, is_answer=False))
