"""The base of the constraints that narrow another."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from echodraft.decoding.generation import Constraint

Mask = NDArray[np.bool_]


class Wrapper:
    """Passes everything on to `inner`, or allows everything if there is none.

    Only `allowed` must be exact. A draft that `valid_length` lets through is still checked token by token.
    """

    def __init__(self, inner: Constraint | None) -> None:
        self.inner = inner

    def allowed(self) -> Mask | None:
        return self.inner.allowed() if self.inner else None

    def accept(self, token: int) -> None:
        if self.inner:
            self.inner.accept(token)

    def forced(self) -> list[int]:
        return self.inner.forced() if self.inner else []

    def valid_length(self, tokens: Sequence[int]) -> int:
        return self.inner.valid_length(tokens) if self.inner else len(tokens)
