"""Reading one call, or one list of calls, into events."""

import re
from collections.abc import Sequence

from echodraft.chat.events import CallArguments, CallEnd, CallStart, Content
from echodraft.chat.formats.table import Syntax, Tags
from echodraft.chat.parsing.arguments import parse_json, python_calls, read_gemma, read_json, read_tagged, to_json
from echodraft.chat.parsing.scanner import Malformed, Reading, Scanner
from echodraft.chat.schemas import Schema
from echodraft.chat.templates import Tool


class CallReader:
    """A call is started as soon as its name is known. One that then raises `Malformed` must be abandoned."""

    def __init__(self, scanner: Scanner, tools: Sequence[Tool], events: list[Content]) -> None:
        self._scanner, self._events = scanner, events
        functions = (tool.get("function", tool) for tool in tools)
        self.schemas: dict[str, Schema] = {each["name"]: each.get("parameters") or {} for each in functions}
        self.ended = 0  # calls
        self.unended = False
        self._index = -1
        self._written: list[str] = []
        self._last = ""

    def read(self, options: Sequence[Syntax]) -> Reading[None]:
        """Read what follows an opener, which all the `options` share."""
        yield from self._scanner.spaces()
        bracket = (yield from self._scanner.peek()) in ("{", "[")
        syntax = max(options, key=lambda each: (each.arguments in ("envelope", "python")) == bracket)
        if syntax.arguments == "envelope":
            yield from self.read_envelopes()
        elif syntax.arguments == "python":
            yield from self.read_python(syntax.closers)
        else:
            yield from self._read_headed(syntax)
        yield from self._skip_closers(syntax.closers)

    def read_envelopes(self) -> Reading[None]:
        """Read {"name": ..., "arguments": ...}, or a list of such."""
        listed = yield from self._token("[")
        yield from self._read_envelope()
        while listed and (yield from self._token(",")):
            yield from self._read_envelope()
        if listed:
            yield from self._token("]")

    def read_python(self, closers: tuple[str, ...]) -> Reading[None]:
        parts: list[str] = []
        yield from self._scanner.until(closers, parts.append)
        calls = python_calls("".join(parts))
        if not calls or any(name not in self.schemas for name, _ in calls):
            raise Malformed
        for name, arguments in calls:
            self._start(name)
            self._write(arguments)
            self._end()

    def read_json_arguments(self, name: str) -> Reading[None]:
        self._start(name)
        yield from self._scanner.spaces()
        yield from read_json(self._scanner, self._write)
        self._end()

    def abandon(self) -> None:
        """End the call that was started, if there is one, as broken."""
        if self.unended:
            self._events.append(CallEnd(self._index, broken=True))
        self.unended = False

    def _read_headed(self, syntax: Syntax) -> Reading[None]:
        scanner, tags = self._scanner, syntax.arguments
        head, end = yield from scanner.field(syntax.head_ends)
        if not (found := re.fullmatch(syntax.head, head.strip(), re.DOTALL)):
            raise Malformed
        self._start(name := found["name"].strip())
        if isinstance(tags, Tags):
            scanner.take(0 if end in (tags.open, *tags.ends) else len(end))
            yield from read_tagged(scanner, self._write, tags, self.schemas[name])
        else:
            yield from (read_json if tags == "json" else read_gemma)(scanner, self._write)
        self._end()

    def _read_envelope(self) -> Reading[None]:
        fields: dict[str, object] = {}
        streamed = False
        if not (yield from self._token("{")):
            raise Malformed
        while True:
            key = yield from self._value()
            if not isinstance(key, str) or not (yield from self._token(":")):
                raise Malformed
            yield from self._scanner.spaces()
            key = "arguments" if key == "parameters" else key
            if key == "arguments" and "name" in fields and not streamed and (yield from self._scanner.peek()) == "{":
                self._start(fields["name"])
                yield from read_json(self._scanner, self._write)
                streamed = True
            else:
                fields[key] = yield from self._value()
                self._check_name(fields.get("name", next(iter(self.schemas))))
            if (separator := (yield from self._token(",", "}"))) == "}":
                break
            if not separator:
                raise Malformed
        if not streamed:
            self._start(fields.get("name"))
            arguments = fields.get("arguments") or {}
            self._write(arguments.strip() if isinstance(arguments, str) else to_json(arguments))
        self._end()

    def _value(self) -> Reading[object]:
        parts: list[str] = []
        yield from self._scanner.spaces()
        yield from read_json(self._scanner, parts.append)
        return parse_json("".join(parts))

    def _token(self, *options: str) -> Reading[str]:
        yield from self._scanner.spaces()
        return (yield from self._scanner.skip(*options))

    def _skip_closers(self, closers: Sequence[str]) -> Reading[None]:
        for closer in closers:
            yield from self._token(closer)

    def _check_name(self, name: object) -> str:
        if not isinstance(name, str) or name not in self.schemas:
            raise Malformed
        return name

    def _start(self, name: object) -> None:
        self._events.append(CallStart(self._index + 1, self._check_name(name)))
        self._index, self._written, self._last = self._index + 1, [], ""
        self.unended = True

    def _write(self, text: str) -> None:
        """The last character is held back, so that the arguments of a call that is cut off are never valid JSON."""
        self._written.append(text)
        text = self._last + text
        self._last = text[-1:]
        if text[:-1]:
            self._events.append(CallArguments(self._index, text[:-1]))

    def _end(self) -> None:
        if not isinstance(parse_json("".join(self._written)), dict):
            raise Malformed
        self._events += [CallArguments(self._index, self._last), CallEnd(self._index)]
        self._scanner.taken.clear()
        self.ended, self.unended = self.ended + 1, False
