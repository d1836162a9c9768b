"""A learned head's weights, and their safetensors file."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from echodraft.util.errors import EchodraftError
from echodraft.util.writing import replacing

Floats = NDArray[np.float32]
_FORMAT_KEY, _FORMAT = "echodraft.head", "1"


class HeadWeights(NamedTuple):
    """The field names are those of the file's tensors.

    The input x is a standardised hidden state, followed by the normalised embedding of the token chosen from it.
    The next standardised state is linear x + bias + down (silu(gate x) * up x).
    """

    linear: Floats
    gate: Floats
    up: Floats
    down: Floats
    bias: Floats
    mean: Floats  # of the model's hidden states
    deviation: Floats
    embedding_mean: Floats
    logit_scale: Floats  # one number, for a hidden state's products with the model's output matrix
    tokens: NDArray[np.int32]  # the short list that it scores

    def standardised(self, states: NDArray[np.floating]) -> Floats:
        return (states.astype(np.float32, copy=False) - self.mean) / self.deviation

    def normalised(self, embeddings: Floats) -> Floats:
        centred = embeddings - self.embedding_mean
        normalised: Floats = centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + 1e-20)
        return normalised


class HeadLabel(NamedTuple):
    """What the file says of itself."""

    model: str  # the identity of its content
    model_name: str
    private: bool  # whether it was learned from a user's own prompts


def write_head(path: Path, weights: HeadWeights, label: HeadLabel) -> None:
    tensors = {
        name: np.ascontiguousarray(each, np.float16 if each.ndim == 2 else None)
        for name, each in weights._asdict().items()
    }
    metadata = {
        _FORMAT_KEY: _FORMAT,
        "model": label.model,
        "model_name": label.model_name,
        "private": str(label.private).lower(),
        "crc32": _checksum(tensors),
    }
    with replacing(path, 0o600 if label.private else 0o666) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors, metadata))


def is_safetensors(path: Path) -> bool:
    """Such a file has the length of its header, and then that header in JSON."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return path.suffix == ".safetensors" or (start[8:] == b"{" and not start.startswith(b"GGUF"))


def read_label(path: Path) -> HeadLabel:
    metadata = _read_metadata(path)
    return HeadLabel(metadata.get("model", ""), metadata.get("model_name", ""), metadata.get("private") != "false")


def read_head(path: Path) -> HeadWeights:
    checksum = _read_metadata(path).get("crc32")
    try:
        tensors = safetensors.numpy.load_file(path)
    except (SafetensorError, TypeError) as error:
        raise _damaged(path, str(error)) from None
    if checksum != _checksum(tensors):
        raise _damaged(path, "its checksum is wrong")
    if tensors.keys() != set(HeadWeights._fields) or not all(np.isfinite(each).all() for each in tensors.values()):
        raise _damaged(path, "it lacks some weights, or they are not numbers")
    tokens = tensors.pop("tokens").astype(np.int32)
    weights = HeadWeights(**{name: each.astype(np.float32) for name, each in tensors.items()}, tokens=tokens)
    if not _fit_together(weights):
        raise _damaged(path, "its weights do not fit together")
    return weights


def _read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except SafetensorError as error:
        raise _damaged(path, str(error)) from None
    except OSError as error:
        raise EchodraftError(f"Cannot read the draft head {path}: {error.strerror or error}.") from None
    if _FORMAT_KEY not in metadata:
        raise EchodraftError(f"{path} is a safetensors file, but not a draft head that `echodraft learn` made.")
    if metadata[_FORMAT_KEY] != _FORMAT:
        raise EchodraftError(f"The draft head {path} was made by a later echodraft. Upgrade, or learn it again.")
    return metadata


def _fit_together(weights: HeadWeights) -> bool:
    width, hidden, listed = weights.mean.size, weights.gate.size // max(2 * weights.mean.size, 1), weights.tokens.size
    matrices = [(width, 2 * width), (hidden, 2 * width), (hidden, 2 * width), (width, hidden)]
    shapes = [*matrices, *[(width,)] * 4, (1,), (listed,)]
    has_shapes = [each.shape for each in weights] == shapes and min(width, hidden, listed) > 0
    return has_shapes and bool(weights.tokens.min() >= 0 and weights.deviation.min() > 0)


def _checksum(tensors: dict[str, NDArray[np.generic]]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return f"{checksum:08x}"


def _damaged(path: Path, cause: str) -> EchodraftError:
    return EchodraftError(f"The draft head {path} is damaged ({cause}). `echodraft learn` makes a new one.")
