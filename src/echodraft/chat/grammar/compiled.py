"""Grammars that were compiled before. An agent sends the same tools at each turn, and a batch one schema."""

import hashlib
from functools import lru_cache

from echodraft.chat.grammar.guidance import GrammarConstraint, Guidance

_KEPT_GRAMMARS = 8
_LONGEST_KEPT = 1 << 18  # characters
_KEPT_VERDICTS = 4096


class CompiledGrammars:
    """One owner's, since the time saved would tell another which schemas were sent. Threads may share it."""

    def __init__(self, guidance: Guidance) -> None:
        self._guidance = guidance
        self._unused = lru_cache(_KEPT_GRAMMARS)(guidance.compile)
        self._valid: set[bytes] = set()

    def constraint(self, lark: str, subject: str) -> GrammarConstraint:
        """An error begins with the `subject`."""
        if len(lark) > _LONGEST_KEPT:
            return self._guidance.compile(lark, subject)
        return self._unused(lark, subject).copy()

    def check(self, lark: str, subject: str) -> None:
        """Raise what `constraint` would."""
        digest = hashlib.sha256(lark.encode(errors="surrogatepass")).digest()
        if digest in self._valid:
            return
        self._guidance.compile(lark, subject)
        if len(self._valid) >= _KEPT_VERDICTS:
            self._valid.clear()
        self._valid.add(digest)
