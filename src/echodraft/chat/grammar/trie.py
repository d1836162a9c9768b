"""The pieces of a vocabulary as a trie of bytes, in arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Nodes = NDArray[np.intp]


class Trie:
    """Node 0 is the empty text. Nodes are numbered level by level, so the children of each are neighbours."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        texts = sorted({b""} | {piece[: end + 1] for piece in pieces for end in range(len(piece))})
        texts.sort(key=len)
        nodes = {text: node for node, text in enumerate(texts)}
        parents = np.array([nodes[text[:-1]] for text in texts[1:]], np.intp)
        self.size = len(texts)
        self.last_bytes = np.array([0, *(text[-1] for text in texts[1:])], np.uint8)
        self.token_nodes = np.array([nodes[piece] for piece in pieces], np.intp)
        self._child_counts = np.bincount(parents, minlength=self.size)
        self._first_children = 1 + np.cumsum(self._child_counts) - self._child_counts

    def children(self, nodes: _Nodes) -> tuple[_Nodes, _Nodes]:
        """Return the children of all these nodes, and for each child its parent's index in `nodes`."""
        counts = self._child_counts[nodes]
        parents = np.repeat(np.arange(len(nodes)), counts)
        shifts = self._first_children[nodes] - (np.cumsum(counts) - counts)
        return np.arange(len(parents)) + shifts[parents], parents
