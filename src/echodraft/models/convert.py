"""Converting a Llama-architecture safetensors model to a Q8_0 GGUF file, one tensor at a time and without torch."""

import json
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from echodraft.models.convert_sampling import INTEGER_KEYS, advised_sampling
from echodraft.models.convert_version import VERSION, VERSION_KEY, Predecessor, predecessor_of, record_predecessor
from echodraft.models.convert_vocabulary import read_json, write_vocabulary
from echodraft.models.identity import files_identity
from echodraft.util.errors import EchodraftError
from echodraft.util.hashing import file_sha256
from echodraft.util.progress import progress
from echodraft.util.writing import replacing

Floats = NDArray[np.float32]
_FLOATS = ("F32", "F16", "BF16")
_LAYER = (
    "input_layernorm",
    "post_attention_layernorm",
    *(f"self_attn.{each}_proj" for each in "qkvo"),
    *(f"mlp.{each}_proj" for each in ("gate", "up", "down")),
)
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_Q8_0_BLOCK = gguf.GGML_QUANT_SIZES[_Q8_0][0]
_FIRST_SHAPE_KEY = b"general.file_type"  # the keys before it are the name, the sampling and the vocabulary


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Floats]

    @property
    def quantised(self) -> bool:
        return len(self.shape) == 2 and self.shape[1] % _Q8_0_BLOCK == 0


def check_architecture(config: dict[str, Any], name: str) -> None:
    if config.get("model_type") != "llama" or config.get("hidden_act", "silu") != "silu":
        raise EchodraftError(
            f"{name} is a {config.get('model_type', 'unknown')!r} model, and only the Llama architecture is "
            "converted. Give a GGUF file of it, or use --backend transformers."
        )


def convert(folder: Path, output: Path, name: str, *, vocabulary_only: bool = False) -> None:
    config = read_json(folder / "config.json")
    if not vocabulary_only:
        check_architecture(config, name)
    with replacing(output) as scratch:
        writer = gguf.GGUFWriter(scratch, "llama")
        try:
            writer.add_name(name)
            writer.add_string(VERSION_KEY, str(VERSION))
            _write_sampling(writer, folder / "generation_config.json")
            write_vocabulary(writer, folder, config)
            tensors = [] if vocabulary_only else _write_shape(writer, config) + _weights(folder, config)
            weight_bytes = _write_tensors(writer, tensors, f"Converting {name}")
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise EchodraftError(f"Cannot convert {name}: its settings lack or garble {error}.") from None
        finally:
            writer.close()
        if tensors and output.is_file() and _model_digest(output, weight_bytes) == _model_digest(scratch, weight_bytes):
            _hand_on_identity(output, scratch)


def _model_digest(path: Path, weight_bytes: int) -> str:
    """Hash what a converted file computes with: its hyperparameters, its list of tensors, and their data."""
    with path.open("rb") as file:
        header = file.read(max(0, path.stat().st_size - weight_bytes))
    digest = file_sha256(path, start=len(header))
    digest.update(header.rpartition(_FIRST_SHAPE_KEY)[2].rstrip(b"\0"))  # without the padding
    return digest.hexdigest()


def _hand_on_identity(earlier: Path, later: Path) -> None:
    status = earlier.stat()
    identity = files_identity([earlier])
    first = predecessor_of(identity) or Predecessor(identity, status.st_size, status.st_mtime_ns)
    record_predecessor(files_identity([later]), first)


def _write_sampling(writer: gguf.GGUFWriter, path: Path) -> None:
    for key, value in advised_sampling(read_json(path, optional=True)).items():
        if not isinstance(value, int | float) or not abs(value) < 2**31:
            raise EchodraftError(f"{path} has {value!r:.40} for a sampler's setting, where a number belongs.")
        if key in INTEGER_KEYS:
            writer.add_int32(f"general.sampling.{key}", int(value))
        else:
            writer.add_float32(f"general.sampling.{key}", value)


def _write_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> list[_Tensor]:
    """Write the hyperparameters, and return the tensors that stand for some of them."""
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta") or config.get("rope_theta", 10000))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif scaling == "llama3":
        turns = rope["original_max_position_embeddings"] / (math.tau * base ** (np.arange(0, head_size, 2) / head_size))
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        divisors = (1 / (unscaled + (1 - unscaled) / rope["factor"])).astype(np.float32)
        return [_Tensor("rope_freqs.weight", divisors.shape, lambda: divisors)]
    elif scaling != "default":
        raise EchodraftError(f"RoPE scaling of type {scaling!r} is not converted. Give a GGUF file of this model.")
    return []


def _weights(folder: Path, config: dict[str, Any]) -> list[_Tensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    rotated = {"q_proj": heads, "k_proj": config.get("num_key_value_heads") or heads}
    tensors = []
    for path, held in _shards(folder).items():
        for name, stored in held.items():
            if name.endswith("inv_freq"):
                continue
            target = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if target is None or stored.dtype not in _FLOATS:
                raise EchodraftError(f"{path} holds {name} ({stored.dtype}), which is not a plain Llama weight.")
            rotated_heads = rotated.get(name.split(".")[-2])
            tensors.append(_Tensor(target, stored.shape, partial(_read_tensor, stored, rotated_heads)))
    needed = ["model.embed_tokens", "model.norm", *([] if config.get("tie_word_embeddings") else ["lm_head"])]
    needed += [f"model.layers.{layer}.{part}" for layer in range(config["num_hidden_layers"]) for part in _LAYER]
    counts = Counter(tensor.name for tensor in tensors)
    for name in needed:
        count = counts[f"{names.get_name(name)}.weight"]
        if count != 1:
            fault = "is in more than one of the files" if count else "is missing from the files"
            raise EchodraftError(f"The weight {name} {fault} in {folder}. Download the model again.")
    return tensors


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


def _read_tensor(stored: Any, rotated_heads: int | None) -> Floats:
    shape = stored.shape
    values = gguf.dequantize(
        np.asarray(stored.mmap_bytes()).reshape(*shape[:-1], -1), gguf.GGMLQuantizationType[stored.dtype]
    )
    if rotated_heads:  # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head
        values = values.reshape(rotated_heads, 2, shape[0] // rotated_heads // 2, -1).swapaxes(1, 2)
    return np.ascontiguousarray(values, np.float32).reshape(shape)


def _write_tensors(writer: gguf.GGUFWriter, tensors: list[_Tensor], title: str) -> int:
    """Write the whole file, and return how many bytes at its end are weights."""
    for tensor in tensors:
        if tensor.quantised:
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, _Q8_0)
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), math.prod(shape), _Q8_0)
        else:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), 4 * math.prod(tensor.shape))
    sizes = [writer.ggml_pad(info.nbytes, writer.data_alignment) for info in writer.tensors[0].values()]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress(title, sum(math.prod(tensor.shape) for tensor in tensors)) as advance:
        for tensor in tensors:
            values = tensor.read()
            writer.write_tensor_data(gguf.quantize(values, _Q8_0) if tensor.quantised else values)
            advance(values.size)
    return sum(sizes)
