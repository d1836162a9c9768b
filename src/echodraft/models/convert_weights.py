"""A checkpoint's tensors, under GGUF's names and in llama.cpp's layout. Each is read only when it is wanted."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from echodraft.models.convert_families import Family, is_cross_encoder
from echodraft.models.convert_vocabulary import read_json
from echodraft.util.errors import EchodraftError

Floats = NDArray[np.float32]
_FLOATS = ("F32", "F16", "BF16")
# Each expert's gate and up matrices, one above the other.
_JOINED_EXPERTS = re.compile(r"model\.layers\.(\d+)\.block_sparse_moe\.input_linear\.weight")
_CLASSIFIER = {"pooler.dense": "cls", "classifier": "cls.output"}  # a cross-encoder's score needs both layers


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Floats]
    needs_16_bits: bool = False


def weights_of(folder: Path, config: dict[str, Any], family: Family) -> list[Tensor]:
    if family.is_encoder:
        tensors = list(_renamed_encoder(folder, config, family))
        needed = ["token_embd", "token_embd_norm", "token_types", "position_embd"]
        needed += _CLASSIFIER.values() if is_cross_encoder(config) else ()
    else:
        tensors = list(_renamed(folder, config, family))
        needed = ["token_embd", "output_norm", *([] if config.get("tie_word_embeddings", family.ties) else ["output"])]
    needed += [f"blk.{layer}.{part}" for layer in range(config["num_hidden_layers"]) for part in family.layer]
    check_complete(tensors, needed, folder)
    return tensors


def check_complete(tensors: list[Tensor], needed: list[str], folder: Path) -> None:
    counts = Counter(tensor.name for tensor in tensors)
    for name in needed:
        count = counts[f"{name}.weight"]
        if count != 1:
            fault = "is in more than one of the files" if count else "is missing from the files"
            raise EchodraftError(f"The weight for {name} {fault} in {folder}. Download the model again.")


def checkpoint_tensors(folder: Path) -> Iterator[Tensor]:
    """Yield them under their own names, without the buffers that transformers can compute."""
    for path, held in _shards(folder).items():
        for name, stored in held.items():
            if name.endswith(("inv_freq", "position_ids")):
                continue
            if stored.dtype not in _FLOATS:
                raise EchodraftError(f"{path} holds {name} as {stored.dtype}. Only unquantised weights are converted.")
            yield Tensor(name, tuple(stored.shape), partial(_read, stored))


def _renamed(folder: Path, config: dict[str, Any], family: Family) -> Iterator[Tensor]:
    names = gguf.get_tensor_name_map(family.architecture, config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    rotated = {"q_proj": heads, "k_proj": config.get("num_key_value_heads") or heads}
    for name, shape, read, _ in checkpoint_tensors(folder):
        if joined := _JOINED_EXPERTS.fullmatch(name):
            for half, part in enumerate(("gate", "up")):
                half_shape = (shape[0], shape[1] // 2, *shape[2:])
                yield Tensor(f"blk.{joined[1]}.ffn_{part}_exps.weight", half_shape, partial(_half_of, read, half))
            continue
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if target is None:
            raise EchodraftError(f"{folder} holds {name}, which is no weight of {family.title}.")
        rotated_heads = rotated.get(name.split(".")[-2]) if family.rotates_neighbours else None
        yield Tensor(target, shape, partial(_interleaved, read, rotated_heads) if rotated_heads else read)


def _renamed_encoder(folder: Path, config: dict[str, Any], family: Family) -> Iterator[Tensor]:
    names = gguf.get_tensor_name_map(family.architecture, config["num_hidden_layers"])
    for tensor in checkpoint_tensors(folder):
        layer, _, part = tensor.name.removeprefix("bert.").rpartition(".")
        part = {"gamma": "weight", "beta": "bias"}.get(part, part)
        is_for_pretraining = layer.startswith("cls.") or (layer == "pooler.dense" and not is_cross_encoder(config))
        if is_for_pretraining:
            continue
        target = _CLASSIFIER.get(layer) or names.get_name(layer)
        if target is None:
            raise EchodraftError(f"{folder} holds {tensor.name}, which is no weight of {family.title}.")
        # Half of the error that 8 bits make in a vector comes from the values, which are a twelfth of the work.
        yield tensor._replace(name=f"{target}.{part}", needs_16_bits=target.endswith("attn_v") and part == "weight")


def _read(stored: Any) -> Floats:
    data = np.asarray(stored.mmap_bytes()).reshape(*stored.shape[:-1], -1)
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[stored.dtype])
    return np.ascontiguousarray(values, np.float32).reshape(stored.shape)


def _half_of(read: Callable[[], Floats], half: int) -> Floats:
    return np.ascontiguousarray(np.split(read(), 2, axis=1)[half])


def _interleaved(read: Callable[[], Floats], heads: int) -> Floats:
    """Put each row of a head's first half beside that of its second."""
    values = read()
    return np.ascontiguousarray(values.reshape(heads, 2, len(values) // heads // 2, -1).swapaxes(1, 2)).reshape(
        values.shape
    )


def _shards(folder: Path) -> dict[Path, dict[str, Any]]:
    """Return each file's tensors. If there is an index, only what it lists counts."""
    index = folder / "model.safetensors.index.json"
    whole = folder / "model.safetensors"
    places: dict[str, str] = dict(read_json(index)["weight_map"]) if index.exists() else {}
    if whole.exists() and not any((folder / file).exists() for file in places.values()):  # merged, its index left over
        return {whole: _stored_tensors(whole)}
    files = sorted({folder / file for file in places.values()} or folder.glob("model*.safetensors")) or [whole]
    if missing := [path.name for path in files if not path.is_file()]:
        raise EchodraftError(f"{folder} has no {', '.join(missing)}.")
    shards = {}
    for path in files:
        tensors = _stored_tensors(path)
        if places:
            tensors = {name: tensor for name, tensor in tensors.items() if folder / places.get(name, "") == path}
        shards[path] = tensors
    return shards


def _stored_tensors(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        tensors: dict[str, Any] = gguf.utility.SafetensorsLocal(path).tensors
        if all(each.data_range.offset + each.data_range.size <= path.stat().st_size for each in tensors.values()):
            return tensors
    raise EchodraftError(f"{path} is cut off or damaged. Download it again.")
