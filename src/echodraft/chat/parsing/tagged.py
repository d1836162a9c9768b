"""Reading arguments that stand between tags, and passing them on as JSON while they are written."""

import json
import re
from collections.abc import Container
from contextlib import suppress
from xml.sax.saxutils import unescape

from echodraft.chat.formats.definition import CallSyntax, Tags
from echodraft.chat.parsing.json_values import escaped, quoted, read_json
from echodraft.chat.parsing.literals import PythonReader
from echodraft.chat.parsing.scanner import Malformed, Parsing, Scanner, Sink, rewritten
from echodraft.chat.schemas import Schema, properties_of, type_of, types_of


class TaggedReader:
    """Nothing is escaped here and nothing is quoted, so the schema says what is a string.

    Models forget closing tags, and files quote them. So what follows a tag decides whether it is syntax or text.
    `names` are those of all the functions that can be called.
    """

    def __init__(self, scanner: Scanner, syntax: CallSyntax, schema: Schema, names: Container[str]) -> None:
        assert isinstance(syntax.arguments, Tags)
        self._scanner, self._tags, self._schema, self._names = scanner, syntax.arguments, schema, names
        self._next_syntaxes = {each.opener: each for each in (syntax, syntax.unwrapped())}
        self._outer_closer = syntax.closers[0] if syntax.closers else syntax.section[1]
        self._properties, self._seen = properties_of(schema), set[str]()

    def read(self, sink: Sink) -> Parsing[None]:
        tags, separator = self._tags, ""
        sink("{")
        while (marker := (yield from self._scanner.token(tags.open, *tags.ends))) == tags.open:
            key, stated = yield from self._read_header()
            self._seen.add(key)
            types = types_of(self._properties.get(key), self._schema)
            if stated:
                string_name = tags.type_names[0] if tags.type_names else "string"
                types = {"string"} if stated == string_name else set()
            if types == {"string"}:
                sink(f'{separator}{quoted(key)}: "')
                yield from self._read_value(lambda text: sink(escaped(text)), may_be_text=True)
                sink('"')
            else:
                parts: list[str] = []
                may_be_text = "string" in types or not (types or stated)
                yield from self._read_value(parts.append, may_be_text)
                text = "".join(parts)
                if not text.strip() and not may_be_text:
                    continue
                sink(f"{separator}{quoted(key)}: {typed_json(text, types)}")
            separator = ", "
        if not marker:
            raise Malformed
        sink("}")

    def _read_header(self) -> Parsing[tuple[str, str | None]]:
        """Return the key, and the type if the model states one."""
        header, end = yield from self._scanner.field((self._tags.key_end,))
        self._scanner.take(len(end))
        found = re.fullmatch(self._tags.key, header, re.DOTALL)
        if not found:
            raise Malformed
        return unescape(found["key"].strip(), {"&quot;": '"'}), found.groupdict().get("type")

    def _read_value(self, sink: Sink, may_be_text: bool) -> Parsing[None]:
        scanner, tags = self._scanner, self._tags
        between = "\n" if tags.written.endswith("\n") else ""  # two arguments
        margin = "\n" if tags.on_own_lines else ""
        closers = (tags.close, margin + tags.close)
        opener = between + tags.open
        ends = (tags.ends[0], between + tags.ends[0])
        if tags.on_own_lines and not (yield from scanner.upcoming(opener)):
            yield from scanner.skip("\n")
        while marker := (yield from scanner.until((*closers, opener, *ends), sink)):
            mark = scanner.mark()
            scanner.take(len(marker))
            if marker in closers:
                yield from scanner.spaces()
                if (yield from scanner.upcoming(tags.open, tags.ends[0])):
                    return
            elif marker == opener:
                if (yield from self._opens_argument()):
                    return scanner.rewind(mark)
            elif not may_be_text or (yield from self._ends_call(closers)):
                return scanner.rewind(mark)
            sink(scanner.taken(mark))
        raise Malformed

    def _opens_argument(self) -> Parsing[bool]:
        """Tell whether the tag that was just read opens an argument that is still to come."""
        mark, key = self._scanner.mark(), None
        with suppress(Malformed):
            key, _ = yield from self._read_header()
        self._scanner.rewind(mark)
        return key in self._properties and key not in self._seen

    def _ends_call(self, closers: tuple[str, ...]) -> Parsing[bool]:
        """Tell whether the tag that was just read ends the call: it does if the value is never closed after it."""
        scanner, outer = self._scanner, self._outer_closer
        yield from scanner.spaces()
        if outer and (yield from scanner.skip(outer)):
            # The search ends at the next call, or a series of such calls would take quadratic time.
            while following := (yield from scanner.until((*closers, *self._next_syntaxes))):
                if following in closers or (yield from self._call_is_next()):
                    return following not in closers
                scanner.take(len(following))
            return scanner.finish_reason != "length"
        if (yield from scanner.peek()):
            return (yield from self._call_is_next())
        return scanner.finish_reason == "stop" or (scanner.finish_reason is None and not outer)

    def _call_is_next(self) -> Parsing[bool]:
        scanner = self._scanner
        mark, name = scanner.mark(), None
        opener = yield from scanner.skip(*self._next_syntaxes)
        if syntax := self._next_syntaxes.get(opener):
            yield from scanner.spaces()
            with suppress(Malformed):
                head, _ = yield from scanner.field(syntax.head_ends)
                name = syntax.name_in(head)
        scanner.rewind(mark)
        return name in self._names


def typed_json(text: str, types: set[str]) -> str:
    """Return unquoted text as JSON of one of these types, or of any if there are none; else as a string."""
    # Templates print Python's values, so models have learned those too.
    for read in (read_json, lambda scanner, sink: PythonReader(scanner, sink, {}).read_value()):
        with suppress(Malformed):
            value = rewritten(text, read)
            if _is_meant(type_of(json.loads(value)), types, text):
                return value
    return quoted(text)


def _is_meant(kind: str, types: set[str], text: str) -> bool:
    """Tell whether a text that parses as a value of this kind is that value, and not a string."""
    if not types:  # with no type to go by, quotes and round brackets are more likely text than syntax
        return kind != "string" and not text.lstrip().startswith("(")
    if "string" not in types:
        return True
    return kind != "string" and (kind in types or (kind == "integer" and "number" in types))
