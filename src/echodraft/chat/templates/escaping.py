"""Keeping text that spells a control token or a role's marker from becoming that token."""

import re
import secrets
from collections.abc import Collection
from functools import partial
from itertools import groupby
from typing import NamedTuple

from echodraft.chat.formats import format_of
from echodraft.models.tokenizer import Tokenizer

_BETWEEN_BARS = re.compile(r"<[|｜].*>")  # templates build some of these from a role's name
_WHITE_SPACE = [chr(point) for point in range(0x3001) if chr(point).isspace()]


class ControlEscaper:
    """Escape each message, render the template, and encode the result.

    An escaped name has a random mark between its characters, so that it is not taken for its token.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._mark = f"ECHODRAFT{secrets.token_hex(8)}"
        self._cut = f"ECHODRAFT{secrets.token_hex(8)}"  # where an added token's text is split, to be tokenised apart
        format = format_of(template)
        # Markers that a model writes within its turn cannot forge a turn, and templates look for them in old answers.
        written = "" if format.channels else "\0".join(format.markers(calls=True))
        self._added = {
            name
            for name in tokenizer.added_tokens
            if len(name.strip()) > 2 and (name in template or _BETWEEN_BARS.fullmatch(name)) and name not in written
        }
        self._control = re.compile(f"({any_of(tokenizer.control_tokens)})")
        self._any = re.compile(any_of([*tokenizer.control_tokens, *self._added]))
        self._known_margins = {"": _Margins("", "", True)}

    def escape(self, text: str) -> str:
        def hidden(found: re.Match[str]) -> str:
            name = found[0]
            cut = self._cut if name in self._added else ""
            return name[0] + cut + self._mark + self._mark.join(name[1:])

        return self._any.sub(hidden, text)

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "").replace(self._cut, "")

    def encode(self, text: str) -> list[int]:
        encode, continuation = self._tokenizer.encode, self._tokenizer.encode_continuation
        if self._mark not in text:
            return encode(text, control=True, start=True)
        tokens: list[int] = []
        parts = ["", *self._control.split(text), ""]  # each text has a control token or "" on either side
        for before, part, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            part = part.lstrip(self._margins(before).right).rstrip(self._margins(after).left)
            # An added token is matched even with controls off, so its text is tokenised in two halves.
            first, *rest = part.replace(self._mark, "").split(self._cut)
            if first:
                tokens += encode(first) if self._margins(before).restarts else continuation(first)
            for each in rest:
                tokens += continuation(each)
            if after:
                tokens += encode(after, control=True)
        opening = encode("", start=True)
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def _margins(self, name: str) -> "_Margins":
        """Ask the tokenizer itself, since llama.cpp and Hugging Face differ on what is white space."""
        if name not in self._known_margins:
            encode = partial(self._tokenizer.encode, control=True)
            alone = encode(name)
            self._known_margins[name] = _Margins(
                "".join(space for space in _WHITE_SPACE if encode(space + name) == alone),
                "".join(space for space in _WHITE_SPACE if encode(name + space) == alone),
                encode(name + "a") == alone + encode("a"),
            )
        return self._known_margins[name]


class _Margins(NamedTuple):
    """How a control token changes the text beside it."""

    left: str  # the white space that it swallows there: LSTRIP
    right: str  # RSTRIP
    restarts: bool  # whether the text after it is tokenised like the start of a text


def any_of(names: Collection[str]) -> str:
    """Return a pattern that matches the longest of these names.

    Shared beginnings are factored out, since some vocabularies have thousands.
    """
    if not names:
        return "(?!)"  # matches nothing
    if len(names) == 1:
        return re.escape(next(iter(names)))
    groups = groupby(sorted(filter(None, names)), lambda name: name[0])
    options = [re.escape(first) + any_of([name[1:] for name in group]) for first, group in groups]
    optional = "?" if "" in names else ""
    return f"(?:{'|'.join(options)}){optional}"
