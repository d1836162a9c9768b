"""Write a stand-in for a Qwen3.5 model: its shapes and weight types, a known text, and an MTP head of known accuracy.

The layers are random, and too weak to outweigh the embedding, so a pass costs what the real model's does while the
output follows one fixed chain of tokens. Any engine runs the file. It shows speed at a stated acceptance, and nothing
about answers.

An embedding is [A, B]. The output matrix reads A, which names the next token. The MTP head moves B into A's place, and
B equals A for a share `accuracy` of the tokens. So the head is as sure when wrong as when right, unlike a real one.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from random_models.shapes import add_vocabulary, finish, quantised

CHAIN = 8192  # the number of tokens that the chain visits
FIRST = 300  # the lowest of their ids
RARE = 40_000  # one in twenty of them is moved up by this much, as real text has rare tokens
EMBEDDING_SCALE = 64.0  # the size of an embedding's numbers, where a layer adds numbers of size 1
HEAD_SIZE = 256
LINEAR_HEAD_SIZE = 128
KEY_HEADS = 16
RICHER = {Type.Q4_K: Type.Q6_K, Type.IQ4_XS: Type.Q5_K}  # real files give some tensors more bits


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    value_heads: int
    vocabulary: int = 248_320
    experts: int = 0


SHAPES = {
    "0.8B": Shape(24, 1024, 3584, 8, 2, 16),
    "4B": Shape(32, 2560, 9216, 16, 4, 32),
    "27B-quarter": Shape(16, 5120, 17408, 24, 4, 48, 62_080),  # a quarter of the layers and the vocabulary
    "35B-A3B-fifth": Shape(8, 2048, 512, 16, 2, 32, 49_664, experts=256),  # a fifth of the layers and the vocabulary
}


def chain(seed: int = 0) -> list[int]:
    """After each of these tokens the model writes the next."""
    ids = FIRST + np.random.default_rng(seed).permutation(CHAIN)
    return np.where(ids % 20 == 0, ids + RARE, ids).tolist()


def prompt(start: int, guessable: float, run: int, tokens: int = 128, seed: int = 0) -> list[int]:
    """Its answer is the chain from `start`, of which it holds a share `guessable`, in runs of `run`."""
    random = np.random.default_rng(start)
    order = chain(seed)
    text: list[int] = []
    for at in range(start, start + tokens, run + 1):
        if random.random() < guessable * (run + 1) / run:
            text += order[at : at + run + 1]
        else:
            text += random.integers(FIRST + CHAIN, RARE, run + 1).tolist()  # tokens outside the chain
        text.append(int(random.integers(FIRST + CHAIN, RARE)))
    return [*text, order[start]]


def write(path: Path, shape: Shape, accuracy: float = 0.76, seed: int = 0, kind: Type = Type.Q4_K) -> Path:
    """An accuracy of 0.76 gives 2.78 tokens a pass with 3 drafts, which is near what is reported of real heads."""
    writer = gguf.GGUFWriter(path, "qwen35moe" if shape.experts else "qwen35")
    random = np.random.default_rng(seed)

    def noise(size: tuple[int, ...], kind: Type, scale: float = 1) -> np.ndarray:
        pool = quantised(random.standard_normal((512, 256)) * scale / math.sqrt(size[-1]), kind)
        return pool[random.integers(len(pool), size=math.prod(size) // 256)].reshape(*size[:-1], -1)

    def matrix(name: str, *size: int, kind: Type = kind) -> None:
        writer.add_tensor(f"{name}.weight", noise(size, kind), raw_dtype=kind)

    def floats(name: str, *size: int, value: float | None = None) -> None:
        numbers = random.standard_normal(size) / math.sqrt(size[-1]) if value is None else np.full(size, value)
        writer.add_tensor(name, numbers.astype(np.float32))

    half = shape.width // 2
    order = np.array(chain(seed))
    half_a = random.standard_normal((CHAIN, half))
    half_b = np.where(random.random((CHAIN, 1)) < accuracy, half_a, half_a[random.permutation(CHAIN)])
    embeddings = noise((shape.vocabulary, shape.width), Type.Q4_K, EMBEDDING_SCALE * math.sqrt(shape.width))
    embeddings[order] = quantised(np.hstack([half_a, half_b]) * EMBEDDING_SCALE, Type.Q4_K)
    outputs = noise((shape.vocabulary, shape.width), Type.Q6_K, 0.5)
    outputs[np.roll(order, -1)] = quantised(np.hstack([half_a, 0 * half_a]) * 25 / half, Type.Q6_K)
    writer.add_tensor("token_embd.weight", embeddings, raw_dtype=Type.Q4_K)
    writer.add_tensor("output.weight", outputs, raw_dtype=Type.Q6_K)
    floats("output_norm.weight", shape.width, value=1)

    keys = KEY_HEADS * LINEAR_HEAD_SIZE
    values = shape.value_heads * LINEAR_HEAD_SIZE
    # The suffix of each feed-forward network's tensors, and their leading dimensions.
    feed_forwards = {"_exps": (shape.experts,), "_shexp": ()} if shape.experts else {"": ()}
    for layer in range(shape.layers + 1):  # the last is the head's
        block = f"blk.{layer}"
        varying = RICHER.get(kind, kind) if layer % 2 else kind
        if kind == Type.IQ4_XS and layer == 4:
            varying = Type.IQ3_S  # as in Unsloth's 4-bit files, which have one to four such tensors
        for norm in ("attn_norm", "post_attention_norm"):
            floats(f"{block}.{norm}.weight", shape.width, value=1)
        if layer % 4 == 3 or layer == shape.layers:
            matrix(f"{block}.attn_q", 2 * shape.heads * HEAD_SIZE, shape.width)
            matrix(f"{block}.attn_k", shape.kv_heads * HEAD_SIZE, shape.width)
            matrix(f"{block}.attn_v", shape.kv_heads * HEAD_SIZE, shape.width, kind=varying)
            matrix(f"{block}.attn_output", shape.width, shape.heads * HEAD_SIZE)
            for norm in ("attn_q_norm", "attn_k_norm"):
                floats(f"{block}.{norm}.weight", HEAD_SIZE, value=1)
        else:
            matrix(f"{block}.attn_qkv", 2 * keys + values, shape.width, kind=varying)
            matrix(f"{block}.attn_gate", values, shape.width)
            matrix(f"{block}.ssm_beta", shape.value_heads, shape.width)
            matrix(f"{block}.ssm_alpha", shape.value_heads, shape.width)
            matrix(f"{block}.ssm_out", shape.width, values)
            floats(f"{block}.ssm_conv1d.weight", 2 * keys + values, 4)
            floats(f"{block}.ssm_dt.bias", shape.value_heads, value=0)
            floats(f"{block}.ssm_a", shape.value_heads, value=-0.1)
            floats(f"{block}.ssm_norm.weight", LINEAR_HEAD_SIZE, value=1)
        for suffix, experts in feed_forwards.items():
            matrix(f"{block}.ffn_gate{suffix}", *experts, shape.feed_forward, shape.width)
            matrix(f"{block}.ffn_up{suffix}", *experts, shape.feed_forward, shape.width)
            matrix(f"{block}.ffn_down{suffix}", *experts, shape.width, shape.feed_forward, kind=varying)
        if shape.experts:
            floats(f"{block}.ffn_gate_inp.weight", shape.experts, shape.width)
            floats(f"{block}.ffn_gate_inp_shexp.weight", shape.width)
    b_to_a = np.zeros((shape.width, 2 * shape.width))
    b_to_a[np.arange(half), half + np.arange(half)] = EMBEDDING_SCALE
    writer.add_tensor(f"{block}.nextn.eh_proj.weight", quantised(b_to_a, Type.Q8_0), raw_dtype=Type.Q8_0)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        floats(f"{block}.nextn.{norm}.weight", shape.width, value=1)

    _write_settings(writer, shape)
    finish(writer)
    return path


def _write_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_context_length(262_144)
    writer.add_block_count(shape.layers + 1)
    writer.add_nextn_predict_layers(1)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(4)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(LINEAR_HEAD_SIZE)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(shape.value_heads)
    writer.add_ssm_inner_size(shape.value_heads * LINEAR_HEAD_SIZE)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(shape.feed_forward)
        writer.add_expert_shared_feed_forward_length(shape.feed_forward)
    add_vocabulary(writer, shape.vocabulary)
