"""Following whether the model is thinking, and closing its thinking when the budget is spent."""

import codecs

import numpy as np

from echodraft.chat.constraints.vocabulary import Vocabulary
from echodraft.chat.constraints.wrapper import Mask, Wrapper
from echodraft.chat.formats.table import Format
from echodraft.chat.text import unfinished_from
from echodraft.decoding.generation import Constraint


class Thinking:
    """Reasoning opens at the start of the output or, in Harmony, with any message. `opener` is "" outside it."""

    def __init__(self, format: Format, opener: str) -> None:
        self._format, self.opener = format, opener
        self._may_open = format.channels or not opener
        self._kept = max(len(marker) for pair in format.reasoning for marker in pair)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._recent = ""

    @property
    def within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def rest_of_closer(self) -> str:
        """Return what would close the reasoning, given that the model may have begun to."""
        closer = self._format.closers_of(self.opener)[0]
        return closer[len(self._recent) - unfinished_from(self._recent, closer) :]

    def add(self, piece: bytes) -> None:
        text = self._recent + self._decoder.decode(piece)
        if self._may_open and not self.opener:
            text, openers = text.lstrip(), [opener for opener, _ in self._format.reasoning]
            anywhere = self._format.channels
            self.opener = next((each for each in openers if text.startswith(each) or (anywhere and each in text)), "")
            self._may_open = anywhere or (not self.opener and any(each.startswith(text) for each in openers))
        for closer in self._format.closers_of(self.opener):
            if closer in text:
                self.opener, text = "", text.partition(closer)[2]
        self._recent = text[-self._kept :]


class ThinkingBudget(Wrapper):
    """After `budget` tokens of reasoning, the model must write the marker that closes it."""

    def __init__(
        self, inner: Constraint | None, vocabulary: Vocabulary, format: Format, opener: str, budget: int
    ) -> None:
        super().__init__(inner)
        self._vocabulary, self._format, self._left = vocabulary, format, budget
        self._thinking = Thinking(format, opener)
        self._closing: list[int] = []  # the tokens that must come next
        self._closed_once = False
        self._close_if_spent()

    def allowed(self) -> Mask | None:
        if not self._closing:
            return super().allowed()
        mask = np.zeros(len(self._vocabulary.pieces), np.bool_)
        mask[self._closing[0]] = True
        return mask

    def accept(self, token: int) -> None:
        super().accept(token)
        self._left -= bool(self._thinking.opener)
        self._thinking.add(self._vocabulary.pieces[token])
        del self._closing[:1]
        self._close_if_spent()

    def forced(self) -> list[int]:
        return list(self._closing) or super().forced()

    def _close_if_spent(self) -> None:
        thinking = self._thinking
        if self._left > 0 or self._closing or not thinking.opener or thinking.within_character:
            return
        # A model that thinks again instead of answering or calling is taken to its answer.
        tokens = self._vocabulary(thinking.rest_of_closer() + self._format.answer_opener * self._closed_once)
        if self.valid_length(tokens) == len(tokens):  # the request's own grammar may not allow the marker here
            self._closing, self._closed_once = tokens, True
