"""Write GGUF files with random weights and the layer shapes of well-known models.

Their output is meaningless, but a pass through them costs what the same layers of the real model cost. The vocabulary
shrinks with the layers, so that the output matrix keeps its share.
"""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType as Type

from echodraft.backends.llama.library import first_cause, logged_errors

POOL_NUMBERS = 1 << 14  # only this many are quantised, and a matrix draws its blocks from them
FIRST_WORD = 259  # after three special tokens and the bytes; token FIRST_WORD + n is the word "wn"


@dataclass(frozen=True)
class TransformerShape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    window: int = 0
    experts: int = 0
    experts_used: int = 0
    # As in Q4_K_M: the output, and in every other layer the values and the down projection, get more bits.
    types: tuple[Type, Type] = (Type.Q4_K, Type.Q6_K)
    expert_type: Type | None = None

    def cut_to(self, layers: int) -> "TransformerShape":
        return replace(self, layers=layers, vocabulary=self.vocabulary * layers // self.layers // 64 * 64)


SHAPES = {
    "Qwen3-4B": TransformerShape("qwen3", 36, 2560, 9728, 32, 8, 128, 151_936, tied=True).cut_to(4),
    "Llama-3.1-8B": TransformerShape("llama", 32, 4096, 14336, 32, 8, 128, 128_256).cut_to(2),
    "Gemma-3-4B": TransformerShape("gemma3", 34, 2560, 10240, 8, 4, 256, 262_208, tied=True, window=1024).cut_to(6),
    "Qwen3-30B-A3B": TransformerShape(
        "qwen3moe", 48, 2048, 768, 32, 4, 128, 151_936, experts=128, experts_used=8
    ).cut_to(4),
    "gpt-oss-20b": TransformerShape(
        "gpt-oss",
        24,
        2880,
        2880,
        64,
        8,
        64,
        201_088,
        window=128,
        experts=32,
        experts_used=4,
        types=(Type.Q8_0, Type.Q8_0),
        expert_type=Type.MXFP4,
    ).cut_to(2),
}


def write_model(path: Path, shape: TransformerShape) -> Path:
    writer = gguf.GGUFWriter(path, shape.architecture)
    random = np.random.default_rng(0)
    _write_settings(writer, shape)
    for name, size, kind in _tensors(shape):
        if "norm" in name:
            writer.add_tensor(name, np.ones(size, np.float32))
        elif kind == Type.F32:
            writer.add_tensor(name, random.standard_normal(size, np.float32) / math.sqrt(size[-1]))
        else:
            writer.add_tensor(name, _random_blocks(random, size, kind), raw_dtype=kind)
    finish(writer)
    return path


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantised(numbers: np.ndarray, kind: Type) -> np.ndarray:
    numbers = np.ascontiguousarray(numbers, np.float32)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    packed = np.empty((len(numbers), numbers.shape[1] // block * block_bytes), np.uint8)
    importance = np.ones(numbers.shape[1], np.float32)
    source, target, weights = (ctypes.c_void_p(array.ctypes.data) for array in (numbers, packed, importance))
    sizes = map(ctypes.c_int64, (0, *numbers.shape))
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(int(kind), source, target, *sizes, weights)
    return packed


def _random_blocks(random: np.random.Generator, size: tuple[int, ...], kind: Type) -> np.ndarray:
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    pool = quantised(random.standard_normal((POOL_NUMBERS // block, block), np.float32) / math.sqrt(size[-1]), kind)
    return pool[random.integers(len(pool), size=math.prod(size) // block)].reshape(*size[:-1], -1)


def _tensors(shape: TransformerShape) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    usual, finer = shape.types
    biased = shape.architecture == "gpt-oss"
    yield "token_embd.weight", (shape.vocabulary, shape.width), finer if shape.tied else usual
    yield "output_norm.weight", (shape.width,), Type.F32
    if not shape.tied:
        yield "output.weight", (shape.vocabulary, shape.width), finer
    vectors = {"attn_norm": shape.width, "post_attention_norm" if biased else "ffn_norm": shape.width}
    if shape.architecture.startswith("gemma"):
        vectors |= {"post_attention_norm": shape.width, "post_ffw_norm": shape.width}
    if shape.architecture in ("qwen3", "qwen3moe", "gemma3"):
        vectors |= {"attn_q_norm": shape.head_size, "attn_k_norm": shape.head_size}
    if biased:
        vectors["attn_sinks"] = shape.heads
    experts = (shape.experts,) if shape.experts else ()
    suffix = "_exps" if shape.experts else ""
    for layer in range(shape.layers):
        varying = usual if layer % 2 else finer
        matrices = {
            "attn_q": ((shape.heads * shape.head_size, shape.width), usual),
            "attn_k": ((shape.kv_heads * shape.head_size, shape.width), usual),
            "attn_v": ((shape.kv_heads * shape.head_size, shape.width), varying),
            "attn_output": ((shape.width, shape.heads * shape.head_size), usual),
            f"ffn_gate{suffix}": ((*experts, shape.feed_forward, shape.width), shape.expert_type or usual),
            f"ffn_up{suffix}": ((*experts, shape.feed_forward, shape.width), shape.expert_type or usual),
            f"ffn_down{suffix}": ((*experts, shape.width, shape.feed_forward), shape.expert_type or varying),
        }
        if shape.experts:
            matrices["ffn_gate_inp"] = ((shape.experts, shape.width), Type.F32)
        for name, (size, kind) in matrices.items():
            yield f"blk.{layer}.{name}.weight", size, kind
            if biased:
                yield f"blk.{layer}.{name}.bias", size[:-1], Type.F32
        for name, size in vectors.items():
            yield f"blk.{layer}.{name}.weight", (size,), Type.F32


def _write_settings(writer: gguf.GGUFWriter, shape: TransformerShape) -> None:
    writer.add_context_length(32768)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.architecture == "gemma2":
        writer.add_attn_logit_softcapping(2.0)  # far under the real 50, so that it shows on random weights
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.feed_forward)
    add_vocabulary(writer, shape.vocabulary)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    words = size - FIRST_WORD
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"▁w{word}" for word in range(words))]
    )
    writer.add_token_scores([0.0] * size)
    kind = gguf.TokenType
    writer.add_token_types([kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 256, *[kind.NORMAL] * words])


def requantise(source: Path, target: Path, file_type: str) -> Path:
    """Write a real model with the mix of types that llama.cpp calls `file_type`, such as Q4_K_M."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    settings.allow_requantize = True
    with logged_errors() as errors:
        if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
            raise RuntimeError(f"{source} could not be quantised to {file_type}: {first_cause(errors)}")
    return target
