"""Leaving reasoning and text free, and holding each call to its function's schema, however the model spells it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from echodraft.chat.grammar.constraints.thinking import ReasoningTracker
from echodraft.chat.grammar.constraints.wrapper import Mask, Wrapper
from echodraft.chat.grammar.guidance import GrammarConstraint
from echodraft.chat.grammar.lark_writer import MOST_SPACES
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.chat.templates.escaping import any_of

_LONGEST_BARE_START = 1024  # bytes


class BareCalls(NamedTuple):
    """Calls with no opener. They count only at the start of the answer, which may also be JSON or code of its own."""

    grammar: GrammarConstraint  # from their first character
    starts: Mapping[bytes, re.Pattern[bytes]]  # a call has begun once the answer is a pattern's match, then its key


def bare_starts(names: Iterable[str], *, python: bool) -> dict[bytes, re.Pattern[bytes]]:
    """An answer is a call once it has named a function, or begun the arguments of one."""
    names = list(names)
    # In the patterns, an underscore stands for optional white space.
    quoted_name = any_of({json.dumps(name)[1:-1] for name in names})
    envelope = r'(```json)?_(\[_)?\{_("type"_:_"function"_,_)?("arguments|"name"_:_"'
    patterns = {b'"': envelope.replace("_", rf"[ \t\r\n]{{0,{MOST_SPACES}}}") + quoted_name + ")"}
    if python:
        patterns[b"("] = r"\[" + any_of(set(names))
    return {last: re.compile(pattern.encode()) for last, pattern in patterns.items()}


class StrictCalls(Wrapper):
    """A call within the reasoning is only watched. If it breaks the grammar, the model must close its reasoning before
    it ends, since the parser would else take that call for the answer.
    """

    def __init__(
        self,
        calls: Mapping[bytes, GrammarConstraint],
        bare: BareCalls | None,
        thinking: ReasoningTracker,
        vocabulary: Vocabulary,
    ) -> None:
        """`calls` has the grammar for what follows each trigger."""
        super().__init__(None)
        self._calls, self._bare, self._thinking, self._vocabulary = calls, bare, thinking, vocabulary
        self._longest_trigger = max(map(len, calls))
        self._recent = b""  # the end of the free text
        self._answer: bytes | None = b""  # since its start or its last bare call, while that could begin another
        self._call: GrammarConstraint | None = None  # it is `inner` too, unless it is only watched
        self._thought_wrongly = False
        self._barred_by_trigger: dict[tuple[bytes, int], list[int]] = {}

    def allowed(self) -> Mask | None:
        if self.inner:
            return self.inner.allowed()
        if self._thinking.opener:
            barred = self._vocabulary.end_tokens if self._thought_wrongly else []
        else:
            barred = list(self._tokens_that_begin_a_call_wrongly())
        if not barred:
            return None
        mask = np.ones(len(self._vocabulary.pieces), np.bool_)
        mask[barred] = False
        return mask

    def accept(self, token: int) -> None:
        if self.inner:
            self.inner.accept(token)
        else:
            self._follow(token)
        if self._call and self._call.matcher.is_stopped():
            self._call = self.inner = None

    def _follow(self, token: int) -> None:
        piece = self._vocabulary.pieces[token]
        was_thinking = bool(self._thinking.opener)
        self._thinking.add(piece)
        is_thinking = bool(self._thinking.opener)
        if not is_thinking:
            self._call, self._thought_wrongly = None, False
        if not self._call:
            self._call = self._call_begun_by(piece)
        elif not self._call.matcher.try_consume_tokens([token]):
            self._call, self._thought_wrongly = None, True
        if was_thinking or is_thinking:
            self._answer = b""
        elif self._call:
            self._answer = None
        else:
            self._call = self._bare_call_begun_by(piece)
        self.inner = None if is_thinking else self._call

    def _call_begun_by(self, piece: bytes) -> GrammarConstraint | None:
        text = self._recent + piece
        found = [(text.index(trigger), trigger) for trigger in self._calls if trigger in text]
        if not found:
            self._recent = text[-self._longest_trigger :]
            return None
        _, trigger = min(found)
        self._recent = b""
        call = self._calls[trigger].after(self._vocabulary.spelled(text.partition(trigger)[2]))
        if not call and self._thinking.opener:
            self._thought_wrongly = True
        return call

    def _bare_call_begun_by(self, piece: bytes) -> GrammarConstraint | None:
        if not self._bare or self._answer is None:
            return None
        answer = (self._answer + piece).lstrip(b" \t\r\n;,")
        for last, pattern in self._bare.starts.items():
            if any(pattern.fullmatch(answer[: each.start()]) for each in re.finditer(re.escape(last), answer)):
                self._answer = b""
                return self._bare.grammar.after(self._vocabulary.spelled(answer))
        may_be_call = answer[:1] in (b"", b"{", b"[", b"`", b"<") and len(answer) < _LONGEST_BARE_START
        self._answer = answer if may_be_call else None
        return None

    def _tokens_that_begin_a_call_wrongly(self) -> Iterator[int]:
        """One token may end a trigger and go on, as `>[` does, before the call's grammar applies."""
        for trigger, grammar in self._calls.items():
            for written in range(1, len(trigger)):
                if not self._recent.endswith(trigger[:written]):
                    continue
                if (trigger, written) not in self._barred_by_trigger:
                    self._barred_by_trigger[trigger, written] = self._refused(grammar, b"", trigger[written:])
                yield from self._barred_by_trigger[trigger, written]
        if self._bare and self._answer:
            for last, pattern in self._bare.starts.items():
                if pattern.fullmatch(self._answer):
                    yield from self._refused(self._bare.grammar, self._answer + last, last)

    def _refused(self, grammar: GrammarConstraint, written: bytes, start: bytes) -> list[int]:
        """Return the tokens that begin with `start`, and whose rest the grammar does not allow after `written`."""
        vocabulary = self._vocabulary
        begun = grammar.after(vocabulary.spelled(written))
        if not begun:
            return []
        rests = {
            token: vocabulary.spelled(vocabulary.pieces[token][len(start) :])
            for token in vocabulary.beginning_with(start)
        }
        return [token for token, rest in rests.items() if begun.valid_length(rest) < len(rest)]
