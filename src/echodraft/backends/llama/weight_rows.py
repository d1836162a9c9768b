"""Reading rows of a model's matrices from its file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.llama import ggml
from echodraft.backends.llama.header import find_tensor
from echodraft.util.errors import EchodraftError

_EMBEDDINGS = "token_embd.weight"


class WeightRows(NamedTuple):
    """A matrix as ggml holds it, in one of its types."""

    type: int
    width: int
    data: NDArray[np.uint8]  # [row][byte]

    @classmethod
    def of_floats(cls, numbers: NDArray[np.float32]) -> "WeightRows":
        """A vector is one row."""
        floats = np.ascontiguousarray(np.atleast_2d(numbers), np.float32)
        return cls(ggml.F32, floats.shape[1], floats.view(np.uint8))

    @classmethod
    def quantised(cls, matrix: NDArray[np.float32]) -> "WeightRows":
        """In 4 bits, or in floats if the rows are not whole blocks."""
        floats = np.ascontiguousarray(matrix, np.float32)
        rows, width = floats.shape
        if width % ggml.type_traits(ggml.Q4_0).contents.block_size:
            return cls.of_floats(floats)
        data = np.empty((rows, ggml.row_size(ggml.Q4_0, width)), np.uint8)
        ggml.quantize_chunk(ggml.Q4_0, floats.ctypes.data, data.ctypes.data, 0, rows, width, None)
        return cls(ggml.Q4_0, width, data)

    def take(self, rows: Sequence[int] | NDArray[np.integer]) -> "WeightRows":
        return self._replace(data=self.data[rows])

    def floats(self) -> NDArray[np.float32]:
        data = np.ascontiguousarray(self.data)
        if self.type == ggml.F32:
            return data.view(np.float32)
        floats = np.empty((len(data), self.width), np.float32)
        ggml.type_traits(self.type).contents.to_float(data.ctypes.data, floats.ctypes.data, floats.size)
        return floats


class TokenMatrices(NamedTuple):
    """The model's two matrices with a row for each token. They stay on disk until rows are taken."""

    embeddings: WeightRows
    output: WeightRows


def map_token_matrices(path: Path, width: int) -> TokenMatrices:
    embeddings = mapped_rows(path, _EMBEDDINGS, width)
    if not embeddings:
        raise EchodraftError(f"{path} has no table of embeddings as wide as its hidden states.")
    return TokenMatrices(embeddings, mapped_rows(path, "output.weight", width) or embeddings)


def mapped_rows(path: Path, name: str, width: int) -> WeightRows | None:
    place = find_tensor(path, name)
    if not place or width % ggml.type_traits(place.type).contents.block_size:
        return None
    row_bytes = ggml.row_size(place.type, width)
    if place.bytes % row_bytes:
        return None
    data = np.memmap(place.file, np.uint8, "r", place.offset, (place.bytes // row_bytes, row_bytes))
    return WeightRows(place.type, width, np.asarray(data))
