"""Probing whether a back end gives a tree's rows the bits that they have in a chain."""

import random

import numpy as np

from echodraft.backends.base import Backend, Batch, BatchEntry

_PARENTS = (-1, 0, 1, 1, 3)
_PATH = (0, 1, 3, 4)
PROBED_ROWS = len(_PARENTS)


def runs_trees_exactly(backend: Backend) -> bool:
    """A model may use its tokens' order in ways that our kernels do not know of, such as by embedding pairs of them.

    The first slot must be empty.
    """
    *tokens, following = random.Random(0).sample(range(backend.vocabulary_size), len(_PARENTS) + 1)
    chain = [*(tokens[row] for row in _PATH), following]
    try:
        expected = backend.forward(Batch([BatchEntry(0, chain, len(chain))])).logits[0].copy()
        backend.truncate(0, 0)
        in_tree = backend.forward(Batch([BatchEntry(0, tokens, len(tokens), parents=_PARENTS)])).logits[0][list(_PATH)]
        backend.accept(0, _PATH)
        after_path = backend.forward(Batch([BatchEntry(0, [following], 1)])).logits[0]
        return np.array_equal(np.vstack([in_tree, after_path]), expected)
    finally:
        backend.truncate(0, 0)
