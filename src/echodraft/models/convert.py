"""Converting a safetensors model to a GGUF file, one tensor at a time and without torch."""

import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from echodraft.models.convert_families import FAMILIES, Family, NotConverted, family_of
from echodraft.models.convert_pooling import pooling_of
from echodraft.models.convert_sampling import INTEGER_KEYS, advised_sampling
from echodraft.models.convert_version import (
    LONGEST_TEXT_KEY,
    VERSION,
    VERSION_KEY,
    Predecessor,
    predecessor_of,
    record_predecessor,
)
from echodraft.models.convert_vocabulary import read_json, write_vocabulary
from echodraft.models.convert_weights import Tensor, weights_of
from echodraft.models.identity import files_identity
from echodraft.models.quantising import quantise
from echodraft.util.errors import EchodraftError
from echodraft.util.hashing import file_sha256
from echodraft.util.progress import progress
from echodraft.util.writing import replacing, scratch_beside

_Q8_0, _BF16 = Type.Q8_0, Type.BF16
_FIRST_SHAPE_KEY = b"general.file_type"  # the keys before it are the name, the sampling and the vocabulary
# A small error in a router chooses another expert. The others are small, and llama.cpp reads some only as floats.
_IN_FLOATS = ("ffn_gate_inp.weight", "position_embd.weight", "token_types.weight", "cls.weight", "cls.output.weight")


def convert(folder: Path, output: Path, name: str, quant: str = "Q8_0", *, vocabulary_only: bool = False) -> None:
    """Any type but Q8_0 is llama.cpp's work, from a file in 16 bits that is there only meanwhile."""
    if quant == "Q8_0" or vocabulary_only:
        _convert(folder, output, name, None if vocabulary_only else _Q8_0)
        return
    with scratch_beside(output) as unquantised, replacing(output) as scratch:
        _write(folder, unquantised, name, _BF16)
        quantise(unquantised, scratch, quant, name)


def _convert(folder: Path, output: Path, name: str, matrix_type: Type | None) -> None:
    with replacing(output) as scratch:
        weight_bytes = _write(folder, scratch, name, matrix_type)
        replaces_weights = weight_bytes > 0 and output.is_file()
        if replaces_weights and _model_digest(output, weight_bytes) == _model_digest(scratch, weight_bytes):
            _hand_on_identity(output, scratch)


def _write(folder: Path, path: Path, name: str, matrix_type: Type | None) -> int:
    """With no `matrix_type`, only the vocabulary is written. Returns how many bytes at the file's end are weights."""
    config = read_json(folder / "config.json")
    family = FAMILIES["llama"] if matrix_type is None else family_of(config, name)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family.architecture])
    try:
        writer.add_name(name)
        writer.add_string(VERSION_KEY, str(VERSION))
        _write_sampling(writer, folder / "generation_config.json")
        write_vocabulary(writer, folder, config)
        tensors: list[Tensor] = []
        if matrix_type is not None:
            writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{matrix_type.name}"])
            _write_sizes(writer, config)
            if family.is_encoder:
                _write_encoder(writer, folder, config)
            else:
                tensors = _write_decoder(writer, config, family)
            tensors += weights_of(folder, config, family)
        return _write_tensors(writer, tensors, matrix_type or _Q8_0, f"Converting {name}")
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise EchodraftError(f"Cannot convert {name}: its settings lack or garble {error}.") from None
    finally:
        writer.close()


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


def _write_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])


def _write_encoder(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    pooling = pooling_of(folder, config)
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    writer.add_pooling_type(pooling.type)
    if pooling.longest_text:
        writer.add_string(LONGEST_TEXT_KEY, str(pooling.longest_text))


def _write_decoder(writer: gguf.GGUFWriter, config: dict[str, Any], family: Family) -> list[Tensor]:
    """Write the hyperparameters, and return the tensors that stand for some of them."""
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta") or config.get("rope_theta", 10000))
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    for setting, key in family.scales.items():
        writer.add_float32(f"{writer.arch}.{key}", config.get(setting, 1.0))
    for setting, key in family.counts.items():
        writer.add_uint32(f"{writer.arch}.{key}", config[setting])
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif scaling == "llama3" and family.architecture == gguf.MODEL_ARCH.LLAMA:
        turns = rope["original_max_position_embeddings"] / (math.tau * base ** (np.arange(0, head_size, 2) / head_size))
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        divisors = (1 / (unscaled + (1 - unscaled) / rope["factor"])).astype(np.float32)
        return [Tensor("rope_freqs.weight", divisors.shape, lambda: divisors)]
    elif scaling != "default":
        raise NotConverted(f"RoPE scaling of type {scaling!r} is not converted. Give a GGUF file of this model.")
    return []


def _type_for(tensor: Tensor, matrix_type: Type) -> Type:
    if tensor.needs_16_bits and matrix_type == _Q8_0:
        return Type.F16
    is_matrix = len(tensor.shape) > 1 and not tensor.name.endswith(_IN_FLOATS)
    has_whole_blocks = tensor.shape[-1] % gguf.GGML_QUANT_SIZES[matrix_type][0] == 0
    return matrix_type if is_matrix and has_whole_blocks else Type.F32


def _write_tensors(writer: gguf.GGUFWriter, tensors: list[Tensor], matrix_type: Type, title: str) -> int:
    """Write the whole file, and return how many bytes at its end are weights."""
    for tensor in tensors:
        type = _type_for(tensor, matrix_type)
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, type)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), math.prod(shape), type)
    sizes = [writer.ggml_pad(info.nbytes, writer.data_alignment) for info in writer.tensors[0].values()]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress(title, sum(math.prod(tensor.shape) for tensor in tensors)) as advance:
        for tensor in tensors:
            values = tensor.read()
            writer.write_tensor_data(gguf.quantize(values, _type_for(tensor, matrix_type)))
            advance(values.size)
    return sum(sizes)
