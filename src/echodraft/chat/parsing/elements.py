"""Reading MiniMax M3's arguments, which are nested elements, and passing them on as JSON while they are written."""

from echodraft.chat.formats.minimax import CLOSE, ITEM, NAMESPACE, OPEN
from echodraft.chat.parsing.json_values import MAX_NESTING, escaped, quoted
from echodraft.chat.parsing.scanner import Malformed, Parsing, Scanner, Sink
from echodraft.chat.parsing.tagged import typed_json
from echodraft.chat.schemas import Schema, part_of, types_of


class ElementReader:
    """Every tag begins with a token of its own, so text cannot quote one. `root` is the schema of the arguments."""

    def __init__(self, scanner: Scanner, sink: Sink, root: Schema) -> None:
        self._scanner, self._sink, self._root = scanner, sink, root

    def read_arguments(self) -> Parsing[None]:
        yield from self._read_children("invoke", self._root, is_array=False, depth=1)

    def _read_children(self, name: str, schema: object, *, is_array: bool, depth: int) -> Parsing[None]:
        """Read the elements within the element `name`, and its closing tag."""
        scanner, separator = self._scanner, ""
        self._sink("[" if is_array else "{")
        while not (yield from scanner.token(f"{CLOSE}{name}>")):
            if depth >= MAX_NESTING or (yield from scanner.skip(OPEN, CLOSE)) != OPEN:
                raise Malformed
            key, end = yield from scanner.field((">",))
            scanner.take(len(end))
            label = separator if is_array else f"{separator}{quoted(key)}: "
            if (yield from self._read_value(key, part_of(schema, self._root, None if is_array else key), label, depth)):
                separator = ", "
        self._sink("]" if is_array else "}")

    def _read_value(self, key: str, schema: object, label: str, depth: int) -> Parsing[bool]:
        """Write `label` and the value, unless the element is empty and its type has no empty value."""
        scanner, types, item = self._scanner, types_of(schema, self._root), f"{OPEN}{ITEM}>"
        if types == {"string"}:
            self._sink(f'{label}"')
            yield from self._read_text(key, lambda text: self._sink(escaped(text)))
            self._sink('"')
            return True
        parts = [(yield from scanner.spaces())]
        tag, may_be_text = (yield from scanner.upcoming(OPEN, CLOSE, item)), "string" in types or not types
        if tag in (OPEN, item) or (tag and not may_be_text and types & {"array", "object"}):
            is_array = "array" in types if tag == CLOSE else tag == item and types - {"null"} != {"object"}
            self._sink(label)
            yield from self._read_children(key, schema, is_array=is_array, depth=depth + 1)
            return True
        yield from self._read_text(key, parts.append)
        if has_value := may_be_text or not tag:
            self._sink(label + typed_json("".join(parts), types))
        return has_value

    def _read_text(self, key: str, sink: Sink) -> Parsing[None]:
        """Text ends at any tag, since the model may forget the one that closes it."""
        if not (yield from self._scanner.until((NAMESPACE,), sink)):
            raise Malformed
        yield from self._scanner.skip(f"{CLOSE}{key}>")
