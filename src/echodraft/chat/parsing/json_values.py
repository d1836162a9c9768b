"""Copying JSON while it is written. What has been passed on is always the beginning of valid JSON.

Clients parse each partial call that they are sent, and raise at the first wrong character.
"""

import json
import math
import re

from echodraft.chat.parsing.scanner import Malformed, Parsing, Scanner, Sink

MAX_NESTING = 100
WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?P<real>(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_SPACES = re.compile(r"[ \t\r\n]*")
_MAX_DIGITS = 4000  # Python and the SDKs refuse integers of more than 4,300
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_SOUND_TEXT = re.compile(r'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt])*')  # of a string, which can be copied as it is
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def quoted(text: str) -> str:
    return _ENCODER.encode(text)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


def json_scalar(word: str) -> str | None:
    """Return the word if it is JSON. A number too large for clients to hold becomes a string."""
    if number := _NUMBER.fullmatch(word):
        fits = len(word) <= _MAX_DIGITS and not (number["real"] and math.isinf(float(word)))
        return word if fits else quoted(word)
    return word if word in ("true", "false", "null") else None


def read_json(scanner: Scanner, sink: Sink, depth: int = 0) -> Parsing[None]:
    first = yield from scanner.peek()
    if first == '"':
        yield from _read_string(scanner, sink)
    elif first in ("{", "[") and depth < MAX_NESTING:
        yield from _read_container(scanner, sink, depth)
    elif scalar := json_scalar((yield from scanner.run(WORD))):
        sink(scalar)
    else:
        raise Malformed


def read_json_object(scanner: Scanner, sink: Sink) -> Parsing[None]:
    if (yield from scanner.peek()) != "{":
        raise Malformed
    yield from read_json(scanner, sink)


def read_unicode_escape(scanner: Scanner) -> Parsing[str]:
    r"""Read \uXXXX, or a pair of them that spell one character; or return "". Half a pair cannot be sent as UTF-8."""
    if not _UNICODE_ESCAPE.fullmatch((yield from scanner.peek(6))):
        return ""
    units = scanner.take(6)[2:]
    if 0xD800 <= int(units, 16) < 0xDC00 and (yield from scanner.upcoming("\\u")):
        second = yield from scanner.peek(6)
        if _UNICODE_ESCAPE.fullmatch(second) and 0xDC00 <= int(second[2:], 16) < 0xE000:
            units += scanner.take(6)[2:]
    return bytes.fromhex(units).decode("utf-16-be", "replace")


def _read_container(scanner: Scanner, sink: Sink, depth: int) -> Parsing[None]:
    def copy_spaces() -> Parsing[None]:
        spaces = yield from scanner.run(_SPACES)
        sink(spaces)

    def copy(*signs: str) -> Parsing[str]:
        """Copy one of these signs, which must come next."""
        yield from copy_spaces()
        sign = yield from scanner.skip(*signs)
        if not sign:
            raise Malformed
        sink(sign)
        return sign

    opener = yield from copy("{", "[")
    closer = "}" if opener == "{" else "]"
    yield from copy_spaces()
    sign = yield from scanner.skip(closer)
    sink(sign)
    while sign != closer:
        if opener == "{":
            yield from copy_spaces()
            if (yield from scanner.peek()) != '"':
                raise Malformed
            yield from _read_string(scanner, sink)
            yield from copy(":")
        yield from copy_spaces()
        yield from read_json(scanner, sink, depth + 1)
        sign = yield from copy(",", closer)


def _read_string(scanner: Scanner, sink: Sink) -> Parsing[None]:
    """Models write line ends and lone backslashes into strings, and what they mean is plain, so those are escaped."""
    sink(scanner.take(1))
    while (yield from scanner.until(('"', "\\"), lambda text: sink(escaped(text)))) == "\\":
        escape = yield from scanner.peek(2)
        character = ""
        if escape == "\\u":
            character = yield from read_unicode_escape(scanner)
        if character:
            sink(escaped(character))
        elif len(escape) == 2 and escape[1] in '"\\/bfnrt':
            sink(scanner.take_matching(_SOUND_TEXT))
        else:
            scanner.take(1)
            sink("" if escape == "\\'" else "\\\\")  # an apostrophe needs no backslash
    if not scanner.unread:
        raise Malformed
    sink(scanner.take(1))
