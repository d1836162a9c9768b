"""The model's answers as examples to train on: a state and the token chosen from it, and then the next state."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.llama.weight_rows import TokenMatrices
from echodraft.drafting.learned.head_file import Floats
from echodraft.tools.learn.answers import Answer

Rows = NDArray[np.intp]
SHARPNESS = 1.2  # of the probabilities that are learned, since most decoding is colder than the model itself
_SAMPLED_ROWS = 4096  # for statistics


class Examples:
    """All answers end to end, with a row for each token."""

    def __init__(self, answers: Iterable[Answer], matrices: TokenMatrices) -> None:
        self.matrices = matrices
        self._states: list[NDArray[np.float16]] = []  # joining them would hold them twice
        outputs, tokens, logits = [], [], []
        for answer in answers:
            self._states += list(answer.states)
            outputs.append(answer.output)
            tokens.append(answer.top_tokens)
            logits.append(answer.top_logits)
        self.chosen: NDArray[np.int32] = np.concatenate(outputs)
        self.top_tokens: NDArray[np.int32] = np.concatenate(tokens)
        self._top_logits: Floats = np.concatenate(logits)
        shares = np.exp(SHARPNESS * (self._top_logits - self._top_logits[:, :1]))
        self.probabilities: Floats = shares / shares.sum(axis=1, keepdims=True)
        self.has_next = np.ones(len(self.chosen), bool)
        self.has_next[np.cumsum([len(output) for output in outputs]) - 1] = False
        self.rows: Rows = np.flatnonzero(self.has_next)
        self.sampled_rows = self.rows[:: max(len(self.rows) // _SAMPLED_ROWS, 1)]

    def states(self, rows: Rows) -> Floats:
        return np.array([self._states[row] for row in rows], np.float32)

    def embeddings(self, rows: Rows) -> Floats:
        return self.matrices.embeddings.take(self.chosen[rows]).floats()

    def token_weights(self) -> NDArray[np.float64]:
        """Return how much of the model's probability each token of the vocabulary has had."""
        size = len(self.matrices.output.data)
        return np.bincount(self.top_tokens.ravel(), self.probabilities.ravel(), size).astype(np.float64)

    def logit_scale(self) -> float:
        """Some models scale their logits or cap them. This fits one factor to the gaps between their first two."""
        rows = self.sampled_rows[np.isfinite(self._top_logits[self.sampled_rows, 1])]
        first, second = (self.matrices.output.take(self.top_tokens[rows, rank]).floats() for rank in (0, 1))
        products = ((first - second) * self.states(rows)).sum(axis=1)
        gaps = self._top_logits[rows, 0] - self._top_logits[rows, 1]
        return float(products @ gaps / (products @ products)) if products.any() else 1.0
