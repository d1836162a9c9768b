"""Starting a request's own grammar at the answer, where the prompt has opened the reasoning."""

import numpy as np

from echodraft.chat.grammar.constraints.thinking import ReasoningTracker
from echodraft.chat.grammar.constraints.wrapper import Mask, Wrapper
from echodraft.chat.grammar.vocabulary import Vocabulary
from echodraft.decoding.generation import Constraint

_MARGIN_TOKENS = 2  # of line ends, between the reasoning and the answer


class AfterReasoning(Wrapper):
    """The reasoning is free, but must be closed. `inner` is None until the answer has begun."""

    def __init__(self, answer: Constraint, thinking: ReasoningTracker, vocabulary: Vocabulary) -> None:
        super().__init__(None)
        self._answer, self._thinking, self._vocabulary = answer, thinking, vocabulary
        self._line_ends = [token for token in vocabulary.beginning_with(b"\n") if vocabulary.pieces[token].isspace()]
        self._margin_left = _MARGIN_TOKENS

    def allowed(self) -> Mask | None:
        if self.inner:
            return self.inner.allowed()
        if self._thinking.opener:
            mask = np.ones(len(self._vocabulary.pieces), np.bool_)
            mask[self._vocabulary.end_tokens] = False
            return mask
        answers = self._answer.allowed()
        assert answers is not None
        mask = answers.copy()
        mask[self._line_ends] = True
        return mask

    def accept(self, token: int) -> None:
        if self.inner:
            self.inner.accept(token)
        elif self._thinking.opener:
            self._thinking.add(self._vocabulary.pieces[token])
        elif token in self._line_ends:
            self._margin_left -= 1
            if not self._margin_left:
                self.inner = self._answer
        else:
            self.inner = self._answer
            self.inner.accept(token)
