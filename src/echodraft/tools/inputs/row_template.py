"""The template that makes a prompt of a table's row."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from echodraft.tools.inputs.csv_rows import column_key

_BRACED = re.compile(r"\{([^{}]+)\}")
_BRACE = re.compile(r"[{}]")
_JSON_MEMBER = re.compile(r"""\s*("[^"]*"|'[^']*')\s*:""")
_CODE = re.compile(r"[;=\n]|:\s")


class _Part(NamedTuple):
    text: str
    is_placeholder: bool = False


def braced_names(template: str) -> list[str]:
    """List all that may name a column. The table's header is found by these."""
    return _BRACED.findall(template)


def closest_column(name: str, columns: Collection[str], cutoff: float = 0.6) -> str | None:
    by_key = {column_key(column): column for column in columns}
    close = difflib.get_close_matches(column_key(name), by_key, 1, cutoff)
    return by_key[close[0]] if close else None


class RowTemplate:
    """{Name} is a placeholder, and a doubled brace is one brace of text.

    Prompts often show JSON or code, so braces around those are text too, even where two of them close together.
    """

    def __init__(self, template: str, columns: Collection[str]) -> None:
        self._columns = columns
        self._parts = self._split(template)
        self.placeholders = [part.text for part in self._parts if part.is_placeholder]

    def fill(self, cells: Mapping[str, str]) -> str:
        return "".join(cells[part.text] if part.is_placeholder else part.text for part in self._parts)

    def _split(self, template: str) -> list[_Part]:
        parts: list[_Part] = []
        open_braces: list[str] = []  # "{" or "{{", for each that is text and is not yet closed
        at = 0
        while found := _BRACE.search(template, at):
            parts.append(_Part(template[at : found.start()]))
            at = found.start()
            braced = _BRACED.match(template, at)
            if braced and self._is_placeholder(braced[1]):
                parts.append(_Part(braced[1], is_placeholder=True))
                at = braced.end()
                continue
            brace = found[0]
            doubled = brace + brace
            written = doubled if template.startswith(doubled, at) else brace
            if brace == "{":
                open_braces.append(written)
            elif open_braces and open_braces.pop() == "{":
                written = brace
            parts.append(_Part(brace))
            at += len(written)
        return [*parts, _Part(template[at:])]

    def _is_placeholder(self, inside: str) -> bool:
        if column_key(inside) in map(column_key, self._columns):
            return True
        if _JSON_MEMBER.match(inside) or not any(map(str.isalnum, inside)):
            return False
        if _CODE.search(inside):  # a column may be called "Q1: Rating", and be misspelt
            return closest_column(inside, self._columns, cutoff=0.8) is not None
        return True
