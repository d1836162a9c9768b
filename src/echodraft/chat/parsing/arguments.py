"""Reading a call's arguments in each spelling, and passing them on as JSON while they are written."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from xml.sax.saxutils import unescape

from echodraft.chat.formats.gemma4 import QUOTE
from echodraft.chat.formats.table import Tags
from echodraft.chat.parsing.scanner import Malformed, Reading, Scanner, Sink
from echodraft.chat.schemas import properties_of, types_of

_BETWEEN_VALUES = re.compile(r"[\s,:\w.+-]*")
_SCALAR = re.compile(r"[\w.+-]*")
_CONTROL = re.compile(r"[\x00-\x1f]")
_JSON_TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "array": list,
    "object": dict,
}
_MAX_NESTING = 100


def parse_json(text: str) -> Any:
    def refuse(_: str) -> None:
        raise Malformed

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        raise Malformed from None


def to_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        raise Malformed from None


def read_json(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Copy one value. This only finds its end, so the caller must check it."""
    depth = 0
    while True:
        first = yield from scanner.peek()
        if first == '"':
            yield from _read_json_string(scanner, sink)
        elif first and first in "{[]}":
            depth += 1 if first in "{[" else -1
            sink(scanner.take(1))
        elif text := (yield from scanner.run(_BETWEEN_VALUES if depth else _SCALAR)):
            sink(text)
        else:
            raise Malformed
        if depth <= 0:
            return


def _read_json_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Models write line ends and lone backslashes into strings, and what they mean is plain, so those are escaped."""
    sink(scanner.take(1))
    while (
        yield from scanner.until(('"', "\\"), lambda text: sink(_CONTROL.sub(lambda c: _escaped(c[0]), text)))
    ) == "\\":
        escape = yield from scanner.peek(2)
        if escape == "\\u":
            escape = yield from scanner.peek(6)
        if re.fullmatch(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})', escape):
            sink(scanner.take(len(escape)))
        else:
            sink(scanner.take(1) * (0 if escape == "\\'" else 2))
    if not scanner.unread:
        raise Malformed
    sink(scanner.take(1))


def read_gemma(scanner: Scanner, sink: Sink, depth: int = 0) -> Reading[None]:
    yield from scanner.spaces()
    opener = yield from scanner.skip(QUOTE, "{", "[")
    if depth > _MAX_NESTING:
        raise Malformed
    if opener == QUOTE:
        sink('"')
        yield from scanner.until((QUOTE,), lambda text: sink(_escaped(text)))
        if not (yield from scanner.skip(QUOTE)):
            raise Malformed
        sink('"')
    elif opener:
        closer, separator = "}" if opener == "{" else "]", ""
        sink(opener)
        yield from scanner.spaces()
        while not (yield from scanner.skip(closer)):
            sink(separator)
            if opener == "{":
                quote = yield from scanner.skip(QUOTE, '"')
                key, end = yield from scanner.field((quote + ":",))
                scanner.take(len(end))
                sink(to_json(key if quote else key.strip()) + ": ")
            yield from read_gemma(scanner, sink, depth + 1)
            for step in (scanner.spaces(), scanner.skip(","), scanner.spaces()):
                yield from step
            separator = ", "
        sink(closer)
    elif (yield from scanner.peek()) == '"':
        yield from read_json(scanner, sink)
    elif word := (yield from scanner.run(_SCALAR)):
        sink(_typed(word, set()))
    else:
        raise Malformed


def read_tagged(scanner: Scanner, sink: Sink, tags: Tags, schema: Mapping[str, Any]) -> Reading[None]:
    """Nothing is escaped here and nothing is quoted, so the schema says what is a string."""
    unseen, separator = dict(properties_of(schema)), ""
    sink("{")
    while True:
        yield from scanner.spaces()
        if (marker := (yield from scanner.skip(tags.open, *tags.ends))) in tags.ends:
            sink("}")
            return
        if not marker:
            raise Malformed
        header, end = yield from scanner.field((tags.key_end,))
        scanner.take(len(end))
        if not (found := re.fullmatch(tags.key, header, re.DOTALL)):
            raise Malformed
        key, stated = unescape(found["key"].strip(), {"&quot;": '"'}), found.groupdict().get("type")
        types = types_of(unseen.pop(key, {}), schema)
        if stated:
            types = {"string"} if stated == (tags.type_names or ("string",))[0] else set()
        sink(f"{separator}{to_json(key)}: ")
        separator = ", "
        # Models forget closers. A line that opens an argument still to come is taken for that, and not for text.
        others = tuple(f"\n{tags.open}{name}{tags.key_end}" for name in unseen) if tags.on_own_lines else ()
        if types == {"string"}:
            sink('"')
            yield from _read_tagged_value(scanner, lambda text: sink(_escaped(text)), tags, others)
            sink('"')
        else:
            parts: list[str] = []
            yield from _read_tagged_value(
                scanner, parts.append, tags, (*others, *tags.ends[:1] * ("string" not in types))
            )
            sink(_typed("".join(parts), types))


def _read_tagged_value(scanner: Scanner, sink: Sink, tags: Tags, implied_ends: tuple[str, ...]) -> Reading[None]:
    """A closer counts only if an argument or the call's end follows it, since a file may quote the closer."""
    closers = (tags.close, f"\n{tags.close}") if tags.on_own_lines else (tags.close,)
    if tags.on_own_lines:
        yield from scanner.skip("\n")
    while (marker := (yield from scanner.until(closers + implied_ends, sink))) in closers:
        text = scanner.take(len(marker)) + (yield from scanner.spaces())
        if (yield from scanner.upcoming((tags.open, tags.ends[0]))):
            return
        sink(text)
    if not marker:
        raise Malformed


def python_calls(text: str) -> list[tuple[str, str]]:
    """Return the name and the JSON arguments of each call in a list such as [f(a=1), g()]."""

    def literal(node: ast.expr) -> object:
        return (
            {"true": True, "false": False, "null": None}[node.id]
            if isinstance(node, ast.Name)
            else ast.literal_eval(node)
        )

    try:
        listed: Any = _parse_python(text.strip())
        if any(call.args or not all(each.arg for each in call.keywords) for call in listed.elts):
            raise Malformed
        return [
            (ast.unparse(call.func), to_json({each.arg: literal(each.value) for each in call.keywords}))
            for call in listed.elts
        ]
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RecursionError, MemoryError):
        raise Malformed from None


def _parse_python(text: str) -> ast.expr:
    """Python warns of a regular expression's escapes in a plain string, but keeps them, which is what a model means."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text, mode="eval").body


def _typed(text: str, types: set[str]) -> str:
    """Return unquoted text as JSON of one of these types, or of any if there are none; else as a string."""
    # Templates print Python's values, so models have learned those too.
    for parse in (parse_json, lambda source: ast.literal_eval(_parse_python(source))):
        with suppress(Malformed, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            fits = any(isinstance(value, _JSON_TYPES.get(name, ())) for name in types)
            if fits or ("string" not in types and (types or not isinstance(value, str | tuple))):
                return to_json(value)
    return to_json(text)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
