"""The one state machine for text, reasoning and calls. What differs between families is in `formats`."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from echodraft.chat.events import Content, Reasoning, Text, calls_in, joined
from echodraft.chat.formats import gpt_oss
from echodraft.chat.formats.definition import ENVELOPE, Format
from echodraft.chat.parsing.calls import CallReader
from echodraft.chat.parsing.reasoning import ReasoningReader
from echodraft.chat.parsing.scanner import LONGEST_FIELD, Malformed, Parsing, Scanner
from echodraft.chat.parsing.text_emitter import TextEmitter
from echodraft.chat.schemas import Schema
from echodraft.chat.templates.messages import Tool
from echodraft.decoding.generation import FinishReason

_FENCE = "```json"
_HEADER_FIELDS = re.compile(r"<\|start\|>\w*|<\|channel\|>\w*|<\|constrain\|>\w*")
_NAME_FIRST = ENVELOPE.partition("NAME")[0]  # a grammar holds a strict call that begins so, once it has its name


class Parser:
    """Only the given `tools` can be called. `prompt` is the prompt's end, which may have opened the reasoning.

    Clients of `strict` tools raise at a malformed call. So one that may yet be plain JSON is given only when whole.
    """

    def __init__(self, format: Format, tools: Sequence[Tool], prompt: str, *, strict: bool = False) -> None:
        self._format, self._scanner = format, Scanner()
        self._events: list[Content] = []
        self.reasoning = False  # whether it is within that now
        self._ends_within_call = False
        functions = (tool.get("function", tool) for tool in tools)
        self._schemas: dict[str, Schema] = {each["name"]: each.get("parameters") or {} for each in functions}
        self._calls = CallReader(self._scanner, self._schemas, self._events)
        self._text = TextEmitter(Text, self._events, trims=False)
        self._reasoning = TextEmitter(Reasoning, self._events, trims=True)
        self._syntaxes = format.by_opener() if tools else {}
        self._strict = strict
        opened = format.opener_ending(prompt)
        self._parsing = self._read_messages(bool(opened)) if format.channels else self._read_answer(opened)

    def feed(self, text: str) -> list[Content]:
        self._scanner.feed(text)
        next(self._parsing, None)
        return self._take_events()

    def finish(self, reason: FinishReason | None) -> list[Content]:
        """Unless the `reason` is "stop", an unfinished call at the end was cut off, and is not made text."""
        self._scanner.end(reason)
        next(self._parsing, None)
        if not (self._calls.ended or self._ends_within_call):
            self._text.flush()
        return self._take_events()

    def _take_events(self) -> list[Content]:
        events = joined(self._events)
        self._events.clear()
        return events

    def _read_answer(self, opened: str) -> Parsing[None]:
        scanner = self._scanner
        self._text.add((yield from scanner.spaces()))
        written = yield from scanner.skip(*(opener for opener, _ in self._format.reasoning))
        if written or opened:
            yield from self._read_reasoning(self._format.closers_of(written or opened))
            if tags := self._format.answer_tags:
                self._text.add((yield from scanner.spaces()))
                yield from self._read_within(*tags)
        yield from self._read_bare_calls()
        yield from self._read_text(())

    def _read_reasoning(self, closers: tuple[str, ...]) -> Parsing[None]:
        self.reasoning = True
        self._reasoning.part()
        reader = ReasoningReader(self._format, self._schemas, self._reasoning.add)
        closer = yield from self._scanner.until(closers, reader.feed)
        self._scanner.take(len(closer))
        for call in reader.finish(closed=bool(closer), reason=self._scanner.finish_reason):
            self._calls.add(call.name, call.arguments)
        self.reasoning = False
        self._text.trims = True

    def _read_within(self, opener: str, closer: str) -> Parsing[None]:
        """Read an answer that stands between two tags. It may quote the closer, which counts only at the very end."""
        scanner = self._scanner
        if not (yield from scanner.skip(opener)):
            return
        while (yield from self._read_text((closer,))):
            spaces = yield from scanner.spaces()
            if not (yield from scanner.peek()):
                continue
            if not (yield from scanner.upcoming(*self._syntaxes, *self._format.ignored)):
                self._text.add(closer + spaces)

    def _read_text(self, ends: tuple[str, ...]) -> Parsing[str]:
        """Read text and calls, and return the one of `ends` that closed them, or "" at the end of the output."""
        scanner = self._scanner
        markers = (
            *ends,
            *self._syntaxes,
            *self._format.ignored,
            *(self._format.section_marks() if self._schemas else ()),
        )
        while marker := (yield from scanner.until(markers, self._text.add)):
            scanner.take(len(marker))
            if marker in ends:
                break
            if marker in self._syntaxes:
                yield from self._or_as_text(self._calls.read(self._syntaxes[marker]), marker)
        return marker

    def _read_bare_calls(self) -> Parsing[None]:
        scanner = self._scanner
        if not (self._format.bare_calls and self._syntaxes):
            return
        self._text.add((yield from scanner.spaces()))
        start = yield from scanner.upcoming("{", "[", _FENCE, *self._syntaxes)
        if start and start not in self._syntaxes:
            yield from self._or_as_text(self._read_bare_list(start))

    def _read_bare_list(self, start: str) -> Parsing[None]:
        scanner = self._scanner
        reads_python = any(each.arguments == "python" for each in self._format.calls)
        if reads_python and (yield from scanner.upcoming(*(f"[{name}(" for name in self._schemas))):
            # With no opener, this may be an answer in Python until the list has closed.
            yield from self._read_calls(partial(CallReader.read_list, python=True, unbracketed=False), streams=False)
            return
        yield from scanner.skip(_FENCE)
        streams = not self._strict or bool((yield from scanner.upcoming(_NAME_FIRST)))
        yield from self._read_calls(partial(CallReader.read_list, python=False, unbracketed=True), streams=streams)
        if start == _FENCE:
            yield from scanner.token("```")

    def _read_calls(self, read: Callable[[CallReader], Parsing[None]], *, streams: bool) -> Parsing[None]:
        held: list[Content] = []
        yield from read(self._calls if streams else CallReader(self._scanner, self._schemas, held))
        for call in calls_in(held):
            self._calls.add(call.name, call.arguments)

    def _or_as_text(self, read_calls: Parsing[None], opener: str = "") -> Parsing[None]:
        """What turns out to be no call is passed on as text. The `opener` is the last thing that was taken."""
        scanner = self._scanner
        start = scanner.mark()
        if opener:
            start -= 1  # a mark counts takes, so this is the place before the opener
        try:
            yield from read_calls
            self._text.trims = True
        except Malformed:
            text = scanner.taken(max(start, self._calls.last_end))
            begun = self._calls.unended
            self._calls.abandon()
            if scanner.maybe_cut_off and scanner.unread <= LONGEST_FIELD:
                rest = yield from scanner.peek(scanner.unread)
                cut_within_name = bool(opener) and len((text + rest).removeprefix(opener).split()) < 2
                if begun or cut_within_name:
                    scanner.take(len(rest))
                    self._ends_within_call = True
                    return
            self._text.add(text)

    def _read_messages(self, in_reasoning: bool) -> Parsing[None]:
        """Read Harmony. A message with no header is the answer, or what the prompt began."""
        scanner = self._scanner
        self._syntaxes.pop(self._format.calls[-1].opener, None)  # a recipient counts only in a header
        while (yield from scanner.peek()):
            spaces = yield from scanner.spaces()
            header = ""
            if (yield from scanner.upcoming(*gpt_oss.HEADER_OPENERS)):
                mark = scanner.mark()
                yield from scanner.until((gpt_oss.BODY, *gpt_oss.ENDS))
                header = scanner.taken(mark)
                in_reasoning = gpt_oss.ANALYSIS in header
                if not (yield from scanner.skip(gpt_oss.BODY)):
                    if scanner.maybe_cut_off and not scanner.unread:
                        return
                    self._text.add(_HEADER_FIELDS.sub("", header).strip())  # the model began its text in the header
            else:
                self._text.add(spaces)
            if recipient := re.search(self._format.calls[-1].head, header):
                yield from self._or_as_text(self._calls.read_json_arguments(recipient["name"]))
                in_reasoning = False
            if in_reasoning:
                yield from self._read_reasoning(gpt_oss.ENDS[:1])
            else:
                self._text.part()
                yield from self._read_text(gpt_oss.ENDS)
