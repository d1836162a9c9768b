"""Reading one call, or one list of calls, into events."""

import json
import re
from collections.abc import Mapping, Sequence

from echodraft.chat.events import CallArguments, CallEnd, CallStart, Content
from echodraft.chat.formats.definition import CallSyntax, Tags
from echodraft.chat.parsing.elements import ElementReader
from echodraft.chat.parsing.json_values import read_json, read_json_object
from echodraft.chat.parsing.literals import GemmaReader, PythonReader
from echodraft.chat.parsing.scanner import Malformed, Parsing, Scanner, rewritten
from echodraft.chat.parsing.tagged import TaggedReader
from echodraft.chat.schemas import Schema

_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class CallReader:
    """A call is started as soon as its name is known. One that then raises `Malformed` must be abandoned."""

    def __init__(self, scanner: Scanner, schemas: Mapping[str, Schema], events: list[Content]) -> None:
        self._scanner, self._schemas, self._events = scanner, schemas, events
        self.ended = 0  # whole calls
        self.last_end = 0  # the scanner's mark after the last of them
        self.unended = False  # whether a call has started, and not ended
        self._index = -1
        self._last = ""  # the character of its arguments that is held back

    def read(self, options: Sequence[CallSyntax]) -> Parsing[None]:
        """Read what follows an opener, which all the `options` share."""
        yield from self._scanner.spaces()
        at_bracket = (yield from self._scanner.peek()) in ("{", "[")
        syntax = next((each for each in options if each.names_itself == at_bracket), options[0])
        if syntax.names_itself:
            yield from self.read_list(python=syntax.arguments == "python", unbracketed=bool(syntax.closers))
        else:
            yield from self._read_headed(syntax)
        for closer in syntax.closers:
            yield from self._scanner.token(closer)

    def read_list(self, *, python: bool, unbracketed: bool) -> Parsing[None]:
        """Read {"name": ..., "arguments": ...} or, in `python`, f(a=1); or a list of such.

        With `unbracketed`, JSON objects that follow one another are a list too.
        """
        scanner = self._scanner
        listed = yield from scanner.token("[")
        more = True
        while more:
            yield from scanner.spaces()
            in_python = python and (yield from scanner.peek()) != "{"
            if in_python:
                yield from self._read_python_call()
            else:
                yield from self._read_envelope()
            if listed or in_python:
                more = bool((yield from scanner.token(",")))
                if listed and (yield from scanner.token("]")):
                    return
            elif unbracketed:
                yield from scanner.run(_BETWEEN_CALLS)
                more = (yield from scanner.peek()) == "{"
            else:
                return

    def read_json_arguments(self, name: str) -> Parsing[None]:
        self._start(name)
        yield from self._scanner.spaces()
        yield from read_json_object(self._scanner, self._write)
        self._end()

    def add(self, name: object, arguments: str) -> None:
        """Report a call that is already whole."""
        self._start(name)
        self._write(arguments)
        self._end()

    def abandon(self) -> None:
        """End the call that was started, if there is one, as broken."""
        if self.unended:
            self._events.append(CallEnd(self._index, broken=True))
        self.unended = False

    def _read_headed(self, syntax: CallSyntax) -> Parsing[None]:
        scanner, tags = self._scanner, syntax.arguments
        name, end = yield from self._read_name(syntax)
        if isinstance(tags, Tags):
            scanner.take(0 if end in (tags.open, *tags.ends) else len(end))
            yield from TaggedReader(scanner, syntax, self._schemas[name], self._schemas).read(self._write)
        elif tags == "elements":
            scanner.take(len(end))
            yield from ElementReader(scanner, self._write, self._schemas[name]).read_arguments()
        elif tags == "gemma":
            yield from GemmaReader(scanner, self._write, self._schemas[name]).read_arguments()
        else:
            yield from read_json_object(scanner, self._write)
        self._end()

    def _read_python_call(self) -> Parsing[None]:
        scanner = self._scanner
        name = yield from scanner.skip(*self._schemas)
        yield from scanner.spaces()
        if (yield from scanner.peek()) != "(":
            raise Malformed
        self._start(name)
        yield from PythonReader(scanner, self._write, self._schemas[name]).read_arguments()
        yield from scanner.spaces()
        # The bracket may have been part of a string with unescaped quotes, so what follows must fit too.
        following = yield from scanner.peek()
        if following not in (",", "]", "<") and (following or scanner.maybe_cut_off):
            raise Malformed
        self._end()

    def _read_name(self, syntax: CallSyntax) -> Parsing[tuple[str, str]]:
        """Start a call, and return its name and the marker after it."""
        mark = self._scanner.mark()
        head, end = yield from self._scanner.field(syntax.head_ends)
        name = syntax.name_in(head)
        if name is None or name not in self._schemas:
            self._scanner.rewind(mark)  # the opener was only mentioned, and a real one may be in this text
            raise Malformed
        self._start(name)
        return name, end

    def _read_envelope(self) -> Parsing[None]:
        scanner = self._scanner
        fields: dict[str, str] = {}  # as JSON; arguments that follow the name are streamed instead
        name, separator = None, ","
        if not (yield from scanner.token("{")):
            raise Malformed
        while separator == ",":
            key = json.loads((yield from self._value()))
            if not isinstance(key, str) or not (yield from scanner.token(":")):
                raise Malformed
            yield from scanner.spaces()
            key = "arguments" if key == "parameters" else key
            if key == "arguments" and name and not self.unended and (yield from scanner.peek()) == "{":
                self._start(name)
                yield from read_json(scanner, self._write)
            else:
                fields[key] = yield from self._value()
                if key == "name":
                    name = self._check_name(json.loads(fields[key]))
            separator = yield from scanner.token(",", "}")
            if not separator:
                raise Malformed
        if self.unended:
            self._end()
        else:
            self.add(name, _arguments_object(fields.get("arguments", "{}")))

    def _value(self) -> Parsing[str]:
        parts: list[str] = []
        yield from self._scanner.spaces()
        yield from read_json(self._scanner, parts.append)
        return "".join(parts)

    def _check_name(self, name: object) -> str:
        if not isinstance(name, str) or name not in self._schemas:
            raise Malformed
        return name

    def _start(self, name: object) -> None:
        self._events.append(CallStart(self._index + 1, self._check_name(name)))
        self._index += 1
        self._last = ""
        self.unended = True

    def _write(self, text: str) -> None:
        """The last character is held back, so that the arguments of a broken call are never valid JSON."""
        text = self._last + text
        self._last = text[-1:]
        if text[:-1]:
            self._events.append(CallArguments(self._index, text[:-1]))

    def _end(self) -> None:
        self._events += [CallArguments(self._index, self._last), CallEnd(self._index)]
        self.last_end = self._scanner.mark()
        self.ended += 1
        self.unended = False


def _arguments_object(text: str) -> str:
    """Models also write the arguments as a string that holds the object, or as an empty value."""
    value = json.loads(text)
    if not value:
        return "{}"
    return rewritten(value if isinstance(value, str) else text, read_json_object)
