"""Reading Python's literals and Gemma's notation, and passing them on as JSON while they are written.

Python's own parser cannot stream, and it reports unknown escapes through the process's warning filters.
"""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress

from echodraft.chat.formats.gemma4 import CALL_END, QUOTE
from echodraft.chat.parsing.json_values import MAX_NESTING, WORD, escaped, json_scalar, quoted, read_unicode_escape
from echodraft.chat.parsing.scanner import Malformed, Parsing, Scanner, Sink
from echodraft.chat.schemas import Schema, part_of, properties_of, types_of

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = tuple(prefix + quote for prefix in ("", "r", "R", "u") for quote in ("'", '"', "'''", '"""'))
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_CODES = {"x": 2, "U": 8}  # how many hexadecimal digits follow
_LONGEST_NAME = 96  # of a Unicode character, with its escape
_LONGEST_NUMBER = 400  # in a spelling that only Python has


class PythonReader:
    """`root` is the schema of the arguments. It says which values without quotes are strings."""

    _key = re.compile(r"[^=,()\[\]{}'\"\n]*")
    _signs: tuple[str, ...] = ("=",)  # between a key and its value

    def __init__(self, scanner: Scanner, sink: Sink, root: Schema) -> None:
        self._scanner, self._sink, self._root = scanner, sink, root

    def read_arguments(self) -> Parsing[None]:
        """Read from the opening bracket to the closing one."""
        yield from self._read_pairs(_CLOSERS[self._scanner.take(1)], self._root, 0)

    def read_value(self, schema: object = None, depth: int = 1, closer: str = "") -> Parsing[None]:
        """`closer` is that of the container which holds the value."""
        opener = yield from self._scanner.token(*_CLOSERS, *_QUOTES)
        if depth >= MAX_NESTING:
            raise Malformed
        if opener == "{":
            yield from self._read_pairs("}", schema, depth)
        elif opener in _CLOSERS:
            yield from self._read_items(_CLOSERS[opener], schema, depth)
        elif opener:
            self._sink('"')
            yield from self._read_string(
                opener, lambda text: self._sink(escaped(text)), argument=depth == 1 and closer == ")"
            )
            self._sink('"')
        else:
            yield from self._read_unquoted(types_of(schema, self._root), depth, closer)

    def _read_items(self, closer: str, schema: object, depth: int) -> Parsing[None]:
        items, separator = part_of(schema, self._root, None), ""
        self._sink("[")
        while not (yield from self._scanner.token(closer)):
            self._sink(separator)
            yield from self.read_value(items, depth + 1, closer)
            yield from self._skip_comma(closer)
            separator = ", "
        self._sink("]")

    def _read_pairs(self, closer: str, schema: object, depth: int) -> Parsing[None]:
        separator = ""
        self._sink("{")
        while not (yield from self._scanner.token(closer)):
            key = yield from self._read_key(depth)
            yield from self._scanner.spaces()
            if not (yield from self._scanner.upcoming(",", closer)):  # a key with no value is left out
                self._sink(f"{separator}{quoted(key)}: ")
                yield from self.read_value(part_of(schema, self._root, key), depth + 1, closer)
                separator = ", "
            yield from self._skip_comma(closer)
        self._sink("}")

    def _skip_comma(self, closer: str) -> Parsing[None]:
        if not (yield from self._scanner.token(",")) and not (yield from self._scanner.upcoming(closer)):
            raise Malformed

    def _read_key(self, depth: int) -> Parsing[str]:
        scanner, parts = self._scanner, list[str]()
        opener = yield from scanner.skip(*_QUOTES)
        if opener:
            yield from self._read_string(opener, parts.append, argument=False)
        else:
            key = yield from self._read_bare_key(depth)
            if not key:
                raise Malformed
            parts.append(key)
        if not (yield from scanner.token(":", "=")):
            raise Malformed
        return "".join(parts)

    def _read_bare_key(self, depth: int) -> Parsing[str]:
        """An argument's name is bare. In a dict, only a number or a constant is."""
        if not depth:
            return (yield from self._scanner.run(self._key)).strip()
        return _scalar((yield from self._scanner.run(WORD))) or ""

    def _read_unquoted(self, types: set[str], depth: int, closer: str) -> Parsing[None]:
        word = yield from self._scanner.run(WORD)
        if not _scalar(word):
            raise Malformed
        self._sink(_typed(word, types))

    def _read_string(self, opener: str, sink: Sink, *, argument: bool) -> Parsing[None]:
        """LFM2's templates escape nothing, so a quote ends an `argument` only where the call can go on."""
        scanner, stray_quote = self._scanner, False
        while True:
            quote = opener.lstrip("rRu")
            while (yield from scanner.until((quote, "\\"), sink)) == "\\":
                if opener[0] in "rR":  # a raw string keeps the backslash, and what follows it
                    escape = yield from scanner.peek(2)
                    scanner.take(len(escape))
                else:
                    escape = yield from self._escape()
                sink(escape)
            if not (yield from scanner.skip(quote)):
                raise Malformed
            mark = scanner.mark()
            spaces = yield from scanner.spaces()
            if spaces and not stray_quote:
                opener_of_next = yield from scanner.skip(*_QUOTES)
                if opener_of_next:  # Python joins neighbouring strings
                    opener = opener_of_next
                    continue
            ends = not argument or (yield from self._call_goes_on(stray_quote))
            scanner.rewind(mark)
            if ends:
                return
            sink(quote)
            stray_quote = True

    def _call_goes_on(self, doubtful: bool) -> Parsing[bool]:
        """A string that has had a stray quote is `doubtful`: it may be code, with calls and lists of its own."""
        scanner = self._scanner
        comma = yield from scanner.skip(",")
        if (yield from scanner.token(")")):
            if not doubtful:
                return True
            if (yield from scanner.token(",")):
                yield from scanner.spaces()
                return bool((yield from scanner.run(WORD)) and (yield from scanner.skip("(")))
            yield from scanner.token("]")
            return bool((yield from scanner.token("<"))) or not (yield from scanner.peek())
        if not comma:
            return False
        key = (yield from scanner.run(self._key)).strip()
        return not doubtful or (key in properties_of(self._root) and bool((yield from scanner.skip(*self._signs))))

    def _escape(self) -> Parsing[str]:
        """An escape that Python does not know keeps its backslash, as a regular expression needs."""
        scanner = self._scanner
        letter = (yield from scanner.peek(2))[1:]
        if letter in _ESCAPES:
            return _ESCAPES[scanner.take(2)[1]]
        if letter == "u":
            return (yield from read_unicode_escape(scanner)) or scanner.take(1)
        length = _LONGEST_NAME if letter == "N" else 2 + _CODES.get(letter, 2)
        text = yield from scanner.peek(length)
        for pattern, meaning in _NUMBERED:
            if found := pattern.match(text):
                with suppress(ValueError, KeyError, OverflowError):
                    character = meaning(found[1]).encode(errors="replace").decode()
                    scanner.take(found.end())
                    return character
        return scanner.take(1)


class GemmaReader(PythonReader):
    """Gemma's strings stand between quote tokens and its keys are bare. It also slips into Python, or drops a quote."""

    _key, _signs = re.compile(r"[^:=,{}<\n]*"), (":", "=")

    def _read_bare_key(self, depth: int) -> Parsing[str]:
        scanner = self._scanner
        if (yield from scanner.skip(QUOTE)):
            key, _ = yield from scanner.field((QUOTE,))
        else:
            key = (yield from scanner.run(self._key)).strip()
        yield from scanner.skip(QUOTE)
        return key

    def _skip_comma(self, closer: str) -> Parsing[None]:
        yield from self._scanner.token(",")

    def _read_unquoted(self, types: set[str], depth: int, closer: str) -> Parsing[None]:
        scanner = self._scanner
        if (yield from scanner.skip(QUOTE)):
            self._sink('"')
            if not (yield from scanner.until((QUOTE,), lambda text: self._sink(escaped(text)))):
                raise Malformed
            scanner.take(len(QUOTE))
            self._sink('"')
            return
        start = scanner.mark()
        signs = (QUOTE, CALL_END, ",", closer)
        sign = yield from scanner.until(signs)
        is_scalar = _scalar(scanner.taken(start).strip()) and types != {"string"}
        while sign in (",", closer) and not is_scalar and not (yield from self._ends_value(closer, depth)):
            scanner.take(1)
            sign = yield from scanner.until(signs)
        text = scanner.taken(start)
        if sign in ("", CALL_END) or not text:
            raise Malformed
        self._sink(quoted(text) if (yield from scanner.skip(QUOTE)) else _typed(text.strip(), types))

    def _ends_value(self, closer: str, depth: int) -> Parsing[bool]:
        """Tell whether the comma or the bracket that comes next is syntax, and no part of a string."""
        scanner, mark = self._scanner, self._scanner.mark()
        if scanner.take(1) == closer:
            ends = depth > 1 or (yield from scanner.token(CALL_END)) or not (yield from scanner.peek())
        elif closer == "]" or (yield from scanner.token(closer)):
            ends = True
        else:
            key = (yield from scanner.run(self._key)).strip()
            ends = " " not in key and (yield from scanner.skip(*self._signs))
        scanner.rewind(mark)
        return bool(ends)


_NUMBERED: tuple[tuple[re.Pattern[str], Callable[[str], str]], ...] = (
    (re.compile(r"\\([0-7]{1,3})"), lambda digits: chr(int(digits, 8))),
    (re.compile(r"\\x([0-9a-fA-F]{2})"), lambda digits: chr(int(digits, 16))),
    (re.compile(r"\\U([0-9a-fA-F]{8})"), lambda digits: chr(int(digits, 16))),
    (re.compile(r"\\N\{([\w -]+)\}"), unicodedata.lookup),
)


def _scalar(word: str) -> str | None:
    """Return a number or a constant, in JSON's spelling or Python's, as JSON."""
    if scalar := json_scalar(_CONSTANTS.get(word, word)):
        return scalar
    if len(word) <= _LONGEST_NUMBER and word.isascii():
        with suppress(ValueError):
            return str(int(word, 0))
        with suppress(ValueError):
            return None if word.lstrip("+-").isdigit() else json_scalar(repr(float(word)))  # 007 is no number
    return None


def _typed(text: str, types: set[str]) -> str:
    """A value without quotes keeps its spelling if the schema wants a string, so that 1.10 does not become 1.1."""
    scalar = _scalar(text)
    if not scalar:
        return quoted(text)
    own_types = {"boolean"} if scalar in ("true", "false") else {"number", "integer"}
    wants_text = "string" in types and not types & own_types
    return quoted(text) if wants_text and scalar != "null" else scalar
