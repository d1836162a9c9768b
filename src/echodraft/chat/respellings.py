"""A prompt's text as the model is likely to write it. These go to the drafter; the model sees the prompt as given."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

_MAX_CHARACTERS = 400_000  # in all, the latest messages first
# As printed by cat -n, nl, grep -n and coding agents' file viewers.
_LINE_NUMBER = re.compile(r"^ *\d{1,7}(?:\t|→|: ?| ?\| ?|$)", re.MULTILINE)
_JSON_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"?')
_MIN_NUMBERED_LINES = 3


def respellings(texts: Sequence[str], *, writes_json: bool) -> list[str]:
    writes_json = writes_json or (bool(texts) and _mentions_json(texts[-1]))
    found: list[str] = []
    room = _MAX_CHARACTERS
    for text in reversed(texts):
        if room <= 0:
            break
        for respelled in _respell(text[-room:], writes_json):
            found.append(respelled)
            room -= len(respelled)
    return found[::-1]


def _mentions_json(text: str) -> bool:
    return "json" in text[:1000].lower() + text[-1000:].lower()


def _respell(text: str, writes_json: bool) -> Iterator[str]:
    """Each step works on the result of the one before."""
    if "\r\n" in text:
        text = text.replace("\r\n", "\n")
        yield text
    unescaped = "\n".join(_escaped_strings(text)) if "\\n" in text else ""
    if unescaped:
        yield unescaped
        if _LINE_NUMBER.search(unescaped):
            text = f"{text}\n{unescaped}"
    numbered = []
    for line in text.split("\n"):
        if number := _LINE_NUMBER.match(line):
            numbered.append(line[number.end() :])
    if len(numbered) >= _MIN_NUMBERED_LINES:
        text = "\n".join(numbered) + "\n"
        yield text
    if writes_json and "\n" in text.strip():
        yield json.dumps(text, ensure_ascii=False)


def _escaped_strings(text: str) -> Iterator[str]:
    """Yield the JSON strings of several lines, such as a file inside a tool's result."""
    for literal in _JSON_STRING.findall(text):
        if literal.count("\\n") >= 2:
            with suppress(ValueError):
                yield json.loads(literal).encode(errors="replace").decode().replace("\r\n", "\n")
