"""Following whether the model is thinking, and closing its thinking when the budget is spent."""

import codecs
from collections.abc import Mapping

import numpy as np

from echodraft.chat.formats.definition import Format
from echodraft.chat.grammar.constraints.wrapper import Mask, Wrapper
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.chat.templates.reasoning_spacing import ReasoningSpacing
from echodraft.chat.text_stream import unfinished_from
from echodraft.decoding.generation import Constraint


class ReasoningTracker:
    """Reasoning opens at the start of the output or, in Harmony, with any message. `opener` is "" outside it.

    `prompt` is the prompt's end, which may have opened the reasoning.
    """

    def __init__(self, format: Format, prompt: str) -> None:
        self.format = format
        self.opener = format.opener_ending(prompt)
        self.recent = prompt[len(prompt.rstrip()) :] if self.opener else ""  # the end of the text since the last marker
        self.is_blank = True  # whether the reasoning has only white space so far
        self._may_open = format.channels or not self.opener
        self._kept = max(len(marker) for pair in format.reasoning for marker in pair)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, piece: bytes) -> None:
        text = self.recent + self._decoder.decode(piece)
        if self._may_open and not self.opener:
            text = self._look_for_opener(text.lstrip())
        for closer in self.format.closers_of(self.opener):
            if closer in text:
                self.opener, text = "", text.partition(closer)[2]
        if text.strip():
            self.is_blank = False
        self.recent = text[-self._kept :]

    def _look_for_opener(self, text: str) -> str:
        """Return the text, without the opener if it has one."""
        openers = [opener for opener, _ in self.format.reasoning]
        anywhere = self.format.channels
        for opener in openers:
            if text.startswith(opener) or (anywhere and opener in text):
                self.opener = opener
                self.is_blank = True
                self._may_open = anywhere
                return text.partition(opener)[2]
        self._may_open = anywhere or any(opener.startswith(text) for opener in openers)
        return text


class WithinBudget(Wrapper):
    """After `budget` tokens of reasoning, the model must write `message`, and close the reasoning.

    `spacings` has the white space that the template writes around the reasoning, for each opener.
    """

    def __init__(
        self,
        inner: Constraint | None,
        vocabulary: Vocabulary,
        thinking: ReasoningTracker,
        spacings: Mapping[str, ReasoningSpacing],
        budget: int,
        message: str,
    ) -> None:
        super().__init__(inner)
        self._vocabulary, self._thinking, self._spacings = vocabulary, thinking, spacings
        self._left, self._message = budget, message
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
        if self._thinking.opener:
            self._left -= 1
        self._thinking.add(self._vocabulary.pieces[token])
        del self._closing[:1]
        self._close_if_spent()

    def forced(self) -> list[int]:
        return list(self._closing) or super().forced()

    def _close_if_spent(self) -> None:
        thinking = self._thinking
        if self._left > 0 or self._closing or not thinking.opener or thinking.within_character:
            return
        for text in self._ways_to_close():
            if self._closed_once:  # a model that thinks again instead of answering or calling is taken to its answer
                text += thinking.format.answer_opener
            tokens = self._vocabulary(text)
            if self.valid_length(tokens) == len(tokens):
                self._closing, self._closed_once = tokens, True
                return

    def _ways_to_close(self) -> list[str]:
        """The first is the template's. The second is the bare marker, which a request's own grammar may insist on."""
        thinking = self._thinking
        spacing = self._spacings[thinking.opener]
        closer = thinking.format.closers_of(thinking.opener)[0]
        begun = thinking.recent[unfinished_from(thinking.recent, closer) :]
        if len(begun) > 1:  # one character, such as <, is more likely part of the thought
            rest = closer.removeprefix(begun)
            return [rest + spacing.after_closer, rest]
        if self._message and not self._closed_once:
            margin = self._missing(spacing.after_opener) if thinking.is_blank else ""
            last_words = margin + self._message.removesuffix(spacing.before_closer) + spacing.before_closer
        else:
            last_words = self._missing(spacing.empty if thinking.is_blank else spacing.before_closer)
        return [last_words + closer + spacing.after_closer, closer]

    def _missing(self, spaces: str) -> str:
        """Return what the reasoning lacks to end with this white space."""
        written = len(spaces)
        while not self._thinking.recent.endswith(spaces[:written]):
            written -= 1
        return spaces[written:]
