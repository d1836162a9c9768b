"""Reading MiniMax M3's arguments, which are nested elements, and passing them on as JSON while they are written."""

from echodraft.chat.formats.minimax import CLOSE, ITEM, NAMESPACE, OPEN
from echodraft.chat.parsing.json_values import MAX_NESTING, escaped, quoted
from echodraft.chat.parsing.scanner import Malformed, Parsing, Scanner, Sink
from echodraft.chat.parsing.tagged import typed_json
from echodraft.chat.schemas import Schema, part_of, types_of

_ITEM_TAG = f"{OPEN}{ITEM}>"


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
            if is_array:
                label, part = separator, part_of(schema, self._root, None)
            else:
                label, part = f"{separator}{quoted(key)}: ", part_of(schema, self._root, key)
            written = yield from self._read_value(key, part, label, depth)
            if written:
                separator = ", "
        self._sink("]" if is_array else "}")

    def _read_value(self, key: str, schema: object, label: str, depth: int) -> Parsing[bool]:
        """Write `label` and the value, unless the element is empty and its type has no empty value."""
        scanner = self._scanner
        types = types_of(schema, self._root)
        if types == {"string"}:
            self._sink(f'{label}"')
            yield from self._read_text(key, lambda text: self._sink(escaped(text)))
            self._sink('"')
            return True
        parts = [(yield from scanner.spaces())]
        tag = yield from scanner.upcoming(OPEN, CLOSE, _ITEM_TAG)
        may_be_text = "string" in types or not types
        is_empty_container = tag == CLOSE and not may_be_text and bool(types & {"array", "object"})
        if tag in (OPEN, _ITEM_TAG) or is_empty_container:
            is_object = types - {"null"} == {"object"}  # which may have a key that is named like an array's items
            begins_with_item = tag == _ITEM_TAG and not is_object
            is_array = begins_with_item or (is_empty_container and "array" in types)
            self._sink(label)
            yield from self._read_children(key, schema, is_array=is_array, depth=depth + 1)
            return True
        yield from self._read_text(key, parts.append)
        has_value = may_be_text or not tag
        if has_value:
            self._sink(label + typed_json("".join(parts), types))
        return has_value

    def _read_text(self, key: str, sink: Sink) -> Parsing[None]:
        """Text ends at any tag, since the model may forget the one that closes it."""
        if not (yield from self._scanner.until((NAMESPACE,), sink)):
            raise Malformed
        yield from self._scanner.skip(f"{CLOSE}{key}>")
