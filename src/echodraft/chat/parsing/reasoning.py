"""Reading one stretch of reasoning, which a model sometimes ends with its calls and never closes."""

import re
from collections.abc import Mapping
from contextlib import suppress

from echodraft.chat.events import Content, ToolCall, calls_in
from echodraft.chat.formats import gpt_oss
from echodraft.chat.formats.definition import Format
from echodraft.chat.parsing.calls import CallReader
from echodraft.chat.parsing.scanner import Malformed, Parsing, Scanner, Sink
from echodraft.chat.schemas import Schema
from echodraft.decoding.generation import FinishReason


class ReasoningReader:
    """Passes reasoning to `sink`, but holds calls back until it is known whether the output ends with them.

    It has a scanner of its own, so that an unfinished call cannot hide the marker that closes the reasoning.
    """

    def __init__(self, format: Format, schemas: Mapping[str, Schema], sink: Sink) -> None:
        self._format, self._schemas, self._sink = format, schemas, sink
        self._scanner = Scanner()
        self._syntaxes = format.by_opener() if schemas and not format.channels else {}
        bare = format.calls[0].beginning
        self._bare = (bare,) if self._syntaxes and bare not in self._syntaxes else ()
        self._headers = gpt_oss.CONTROLS if schemas and format.channels else ()
        self._margins = (*format.section_marks(), *format.ignored) if schemas else ()
        self._may_call = False
        self._calls: list[ToolCall] = []
        self._parsing = self._read()

    def feed(self, text: str) -> None:
        self._scanner.feed(text)
        next(self._parsing, None)

    def finish(self, *, closed: bool, reason: FinishReason | None) -> list[ToolCall]:
        """Return the calls, if the output ended with some. Reasoning that was cut off might have gone on after them."""
        self._may_call = not closed and reason != "length"
        self._scanner.end(reason)
        next(self._parsing, None)
        return self._calls

    def _read(self) -> Parsing[None]:
        scanner = self._scanner
        starts = (*self._syntaxes, *self._bare, *self._headers, *self._margins)
        while (yield from scanner.until(starts, self._sink)):
            mark, events = scanner.mark(), list[Content]()
            with suppress(Malformed):
                yield from self._read_calls(CallReader(scanner, self._schemas, events))
                calls = calls_in(events)
                if self._may_call and calls:
                    self._calls = calls
                    return
            self._sink(scanner.taken(mark))

    def _read_calls(self, reader: CallReader) -> Parsing[None]:
        """Read to the end, if there are only calls and their markers on the way."""
        scanner = self._scanner
        while (yield from scanner.peek()):
            start = yield from scanner.upcoming(*self._syntaxes, *self._bare, *self._headers)
            if start in self._syntaxes:
                scanner.take(len(start))
                yield from reader.read(self._syntaxes[start])
            elif start in self._bare:
                yield from reader.read_list(python=False, unbracketed=True)
            elif start:
                header: list[str] = []
                yield from scanner.until((gpt_oss.BODY,), header.append)
                recipient = re.search(self._format.calls[-1].head, "".join(header))
                if not recipient:
                    raise Malformed
                yield from scanner.skip(gpt_oss.BODY)
                yield from reader.read_json_arguments(recipient["name"])
            elif not (yield from scanner.skip(*self._margins)):
                raise Malformed
            yield from scanner.spaces()
