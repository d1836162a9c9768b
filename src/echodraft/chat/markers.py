"""Keeping text that spells a control token or a role's marker from becoming that token."""

import re
import secrets
from collections.abc import Collection
from itertools import groupby

from echodraft.chat.formats import format_of
from echodraft.tokenizer import Tokenizer

_BARRED = re.compile(r"<[|｜].*>")  # templates build some of these from a role's name


class Markers:
    """Disarm each message, render them, and encode the result. Marks between a name's characters hide it meanwhile."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._mark, self._cut = (f"ECHODRAFT{secrets.token_hex(8)}" for _ in range(2))
        format = format_of(template)
        # What a model writes within its own turn forges none, and templates look for it in earlier answers.
        written = "" if format.channels else "\0".join(format.markers(calls=True))
        self._added = {
            name
            for name in tokenizer.added_tokens
            if len(name.strip()) > 2 and (name in template or _BARRED.fullmatch(name)) and name not in written
        }
        self._control = re.compile(f"({_any_of(tokenizer.control_tokens)})")
        self._any = re.compile(_any_of([*tokenizer.control_tokens, *self._added]))

    def disarm(self, text: str) -> str:
        def hidden(found: re.Match[str]) -> str:
            name = found[0]
            return name[0] + self._cut * (name in self._added) + self._mark + self._mark.join(name[1:])

        return self._any.sub(hidden, text)

    def plain(self, text: str) -> str:
        return text.replace(self._mark, "").replace(self._cut, "")

    def encode(self, text: str) -> list[int]:
        encode = self._tokenizer.encode
        if self._mark not in text:
            return encode(text, control=True, start=True)
        tokens: list[int] = []
        for index, part in enumerate(self._control.split(text)):
            # An added token is matched even with controls off, so its text is tokenised in two halves.
            first, *rest = part.replace(self._mark, "").split(self._cut)
            tokens += encode(first, control=index % 2 == 1) if first else []
            for each in rest:
                tokens += self._continuing(each)
        opening = encode("", start=True)
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def _continuing(self, text: str) -> list[int]:
        """Tokenise without the space that SentencePiece puts before a text."""
        lead, whole = self._tokenizer.encode("\n"), self._tokenizer.encode("\n" + text)
        return whole[len(lead) :] if whole[: len(lead)] == lead else self._tokenizer.encode(text)


def _any_of(names: Collection[str]) -> str:
    """Match the longest. Shared beginnings are factored out, since some vocabularies have thousands."""
    if len(names) < 2:
        return "".join(map(re.escape, names)) if names else "(?!)"
    groups = groupby(sorted(filter(None, names)), lambda name: name[0])
    options = [re.escape(first) + _any_of([name[1:] for name in group]) for first, group in groups]
    return f"(?:{'|'.join(options)}){'?' * ('' in names)}"
