"""The one state machine for text, reasoning and calls. What differs between families is in their tables."""

import re
from collections.abc import Callable, Sequence

from echodraft.chat.events import Content, Reasoning, Text, joined
from echodraft.chat.formats import gpt_oss
from echodraft.chat.formats.table import Format, Syntax
from echodraft.chat.parsing.calls import CallReader
from echodraft.chat.parsing.scanner import Malformed, Reading, Scanner
from echodraft.chat.templates import Tool

_FENCE = "```json"


class Parser:
    """Only the given `tools` can be called. `prompt` is the prompt's end, which may have opened the reasoning."""

    def __init__(self, format: Format, tools: Sequence[Tool], prompt: str) -> None:
        self._format, self._scanner = format, Scanner()
        self._events: list[Content] = []
        self._cut_off = False
        self.reasoning = False  # whether it is within that now
        self._calls = CallReader(self._scanner, tools, self._events)
        self._text = _Prose(Text, self._events, trims=False)
        self._reasoning = _Prose(Reasoning, self._events, trims=True)
        self._syntaxes: dict[str, list[Syntax]] = {}  # by opener
        for syntax in format.calls if tools else ():
            self._syntaxes.setdefault(syntax.opener, []).append(syntax)
        opened = open_reasoning(format, prompt)
        self._reading = self._read_messages(bool(opened)) if format.channels else self._read_answer(opened)

    def feed(self, text: str) -> list[Content]:
        self._scanner.unread += text
        next(self._reading, None)
        return self._take_events()

    def finish(self, *, cut_off: bool) -> list[Content]:
        """If the output may have been `cut_off`, an unfinished call at its end is left out, and is not made text."""
        self._scanner.ended, self._cut_off = True, cut_off
        next(self._reading, None)
        if not self._calls.ended:
            self._text.flush()
        return self._take_events()

    def _take_events(self) -> list[Content]:
        events = joined(self._events)
        self._events.clear()
        return events

    def _read_answer(self, opened: str) -> Reading[None]:
        scanner, pairs = self._scanner, self._format.reasoning
        self._text.add((yield from scanner.spaces()))
        if opened := (yield from scanner.skip(*(opener for opener, _ in pairs))) or opened:
            yield from self._read_reasoning(tuple(closer for opener, closer in pairs if opener == opened))
        yield from self._read_bare_calls()
        yield from self._read_text(())

    def _read_reasoning(self, closers: tuple[str, ...]) -> Reading[None]:
        self.reasoning = True
        self._reasoning.part()
        self._scanner.take(len((yield from self._scanner.until(closers, self._reasoning.add))))
        self.reasoning, self._text.trims = False, True

    def _read_text(self, ends: tuple[str, ...]) -> Reading[None]:
        sections = [
            mark.strip() for each in self._syntaxes.values() for syntax in each for mark in syntax.section if mark
        ]
        markers = (*self._syntaxes, *self._format.ignored, *sections)
        while (marker := (yield from self._scanner.until(markers, self._text.add))) and marker not in ends:
            self._scanner.taken.clear()
            self._scanner.take(len(marker))
            if marker in self._syntaxes:
                yield from self._or_as_text(self._calls.read(self._syntaxes[marker]), marker)

    def _read_bare_calls(self) -> Reading[None]:
        scanner = self._scanner
        if not (self._format.bare_calls and self._syntaxes):
            return
        reads_python = any(syntax.arguments == "python" for syntax in self._format.calls)
        python = [f"[{name}(" for name in self._calls.schemas] if reads_python else []
        self._text.add((yield from scanner.spaces()))
        scanner.taken.clear()
        start = yield from scanner.upcoming(("{", "[", _FENCE, *python, *self._syntaxes))
        if start in python:
            yield from self._or_as_text(self._calls.read_python(self._format.ignored))
        elif start and start not in self._syntaxes:
            yield from self._or_as_text(self._read_bare_envelopes())

    def _read_bare_envelopes(self) -> Reading[None]:
        scanner = self._scanner
        fenced, more = (yield from scanner.skip(_FENCE)), True
        while more:
            yield from self._calls.read_envelopes()
            yield from scanner.run(re.compile(r"[\s;,]*"))
            more = (yield from scanner.peek()) == "{"
        if fenced:
            yield from scanner.skip("```")

    def _or_as_text(self, reading: Reading[None], opener: str = "") -> Reading[None]:
        """What turns out to be no call is not lost."""
        try:
            yield from reading
            self._text.trims = True
        except Malformed:
            text = "".join(self._scanner.taken)
            begun = self._calls.unended or (
                opener and len((text + self._scanner.unread).removeprefix(opener).split()) < 2
            )
            self._calls.abandon()
            if self._cut_off and begun:
                self._scanner.unread = ""
            else:
                self._text.add(text)

    def _read_messages(self, in_reasoning: bool) -> Reading[None]:
        """Read Harmony. A message with no header is the answer, or what the prompt began."""
        scanner = self._scanner
        self._syntaxes.pop(self._format.calls[-1].opener, None)  # a recipient counts only in a header
        while (yield from scanner.peek()):
            scanner.taken.clear()
            spaces, header = (yield from scanner.spaces()), list[str]()
            if (yield from scanner.upcoming(gpt_oss.HEADER_OPENERS)):
                yield from scanner.until((gpt_oss.BODY, *gpt_oss.ENDS), header.append)
                in_reasoning = "<|channel|>analysis" in "".join(header)
                if not (yield from scanner.skip(gpt_oss.BODY)):
                    if self._cut_off and not scanner.unread:
                        return
                    self._text.add(
                        re.sub(r"<\|start\|>\w*|<\|channel\|>\w*|<\|constrain\|>\w*", "", "".join(header)).strip()
                    )
            else:
                self._text.add(spaces)
            if recipient := re.search(self._format.calls[-1].head, "".join(header)):
                scanner.taken.clear()
                yield from self._or_as_text(self._calls.read_json_arguments(recipient["name"]))
                in_reasoning = False
            if in_reasoning:
                yield from self._read_reasoning(gpt_oss.ENDS[:1])
            else:
                self._text.part()
                yield from self._read_text(gpt_oss.ENDS)
                yield from scanner.skip(*gpt_oss.ENDS)


def open_reasoning(format: Format, prompt: str) -> str:
    """Return the marker with which the prompt's end opens the reasoning, or ""."""
    return next((opener for opener, _ in format.reasoning if prompt.rstrip().endswith(opener)), "")


class _Prose:
    """Passes text on, but holds white space back until more text shows that it is not just a marker's margin."""

    def __init__(self, kind: Callable[[str], Content], events: list[Content], trims: bool) -> None:
        self._kind, self._events = kind, events
        self.trims = trims  # whether white space before the first text is dropped
        self._spaces = ""
        self._started = False

    def add(self, text: str) -> None:
        text = self._spaces + text
        body = text.rstrip()
        self._spaces = text[len(body) :]
        if body:
            self._events.append(self._kind(body.lstrip() if self.trims and not self._started else body))
            self._started = True

    def part(self) -> None:
        """Keep the next message's text apart from what there is."""
        self._spaces = self._spaces or "\n" * self._started

    def flush(self) -> None:
        if self._spaces and (self._started or not self.trims):
            self._events.append(self._kind(self._spaces))
