"""Write a stand-in for a Qwen3.5 model: its shapes and weight types, a known text, and an MTP head of known accuracy.

The layers are random, and too weak to outvote the embedding, so a pass costs what the real model's does while the
output follows one fixed chain of tokens. Any engine runs the file. It shows speed at a stated acceptance, and nothing
about answers.

An embedding is [A, B]. The output matrix reads A, which names the next token. The MTP head moves B into A's place, and
B equals A for a share `accuracy` of the tokens. So the head is as sure when wrong as when right, unlike a real one.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from random_models.shapes import add_vocabulary, finish, quantised

FIRST, CHAIN = 300, 8192  # the chain visits this many tokens, from this id up
RARE = 40_000  # one in twenty of them is moved up by this much, as real text has rare tokens
LOUD = 64.0  # an embedding's size, to a layer's 1
HEAD, LINEAR_HEAD, KEY_HEADS = 256, 128, 16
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
    return (ids + RARE * (ids % 20 == 0)).tolist()


def prompt(start: int, guessable: float, run: int, tokens: int = 128, seed: int = 0) -> list[int]:
    """Its answer is the chain from `start`, of which it holds a share `guessable`, in runs of `run`."""
    random, order = np.random.default_rng(start), chain(seed)
    text: list[int] = []
    for at in range(start, start + tokens, run + 1):
        quoted = random.random() < guessable * (run + 1) / run
        text += order[at : at + run + 1] if quoted else random.integers(FIRST + CHAIN, RARE, run + 1).tolist()
        text.append(int(random.integers(FIRST + CHAIN, RARE)))
    return [*text, order[start]]


def write(path: Path, s: Shape, accuracy: float = 0.76, seed: int = 0, kind: Type = Type.Q4_K) -> Path:
    """An accuracy of 0.76 gives 2.78 tokens a pass with 3 drafts, which is near what is reported of real heads."""
    writer, random = gguf.GGUFWriter(path, "qwen35moe" if s.experts else "qwen35"), np.random.default_rng(seed)

    def noise(size: tuple[int, ...], kind: Type, scale: float = 1) -> np.ndarray:
        pool = quantised(random.standard_normal((512, 256)) * scale / math.sqrt(size[-1]), kind)
        return pool[random.integers(len(pool), size=math.prod(size) // 256)].reshape(*size[:-1], -1)

    def matrix(name: str, *size: int, kind: Type = kind) -> None:
        writer.add_tensor(f"{name}.weight", noise(size, kind), raw_dtype=kind)

    def floats(name: str, *size: int, value: float | None = None) -> None:
        numbers = random.standard_normal(size) / math.sqrt(size[-1]) if value is None else np.full(size, value)
        writer.add_tensor(name, numbers.astype(np.float32))

    half, order = s.width // 2, np.array(chain(seed))
    a = random.standard_normal((CHAIN, half))
    b = np.where(random.random((CHAIN, 1)) < accuracy, a, a[random.permutation(CHAIN)])
    embeddings = noise((s.vocabulary, s.width), Type.Q4_K, LOUD * math.sqrt(s.width))
    embeddings[order] = quantised(np.hstack([a, b]) * LOUD, Type.Q4_K)
    outputs = noise((s.vocabulary, s.width), Type.Q6_K, 0.5)
    outputs[np.roll(order, -1)] = quantised(np.hstack([a, 0 * a]) * 25 / half, Type.Q6_K)
    writer.add_tensor("token_embd.weight", embeddings, raw_dtype=Type.Q4_K)
    writer.add_tensor("output.weight", outputs, raw_dtype=Type.Q6_K)
    floats("output_norm.weight", s.width, value=1)

    keys, values = KEY_HEADS * LINEAR_HEAD, s.value_heads * LINEAR_HEAD
    for layer in range(s.layers + 1):
        at, varying = f"blk.{layer}", RICHER.get(kind, kind) if layer % 2 else kind
        if kind == Type.IQ4_XS and layer == 4:
            varying = Type.IQ3_S  # as in Unsloth's 4-bit files, which have one to four such tensors
        for norm in ("attn_norm", "post_attention_norm"):
            floats(f"{at}.{norm}.weight", s.width, value=1)
        if layer % 4 == 3 or layer == s.layers:
            matrix(f"{at}.attn_q", 2 * s.heads * HEAD, s.width)
            matrix(f"{at}.attn_k", s.kv_heads * HEAD, s.width)
            matrix(f"{at}.attn_v", s.kv_heads * HEAD, s.width, kind=varying)
            matrix(f"{at}.attn_output", s.width, s.heads * HEAD)
            for norm in ("attn_q_norm", "attn_k_norm"):
                floats(f"{at}.{norm}.weight", HEAD, value=1)
        else:
            matrix(f"{at}.attn_qkv", 2 * keys + values, s.width, kind=varying)
            matrix(f"{at}.attn_gate", values, s.width)
            matrix(f"{at}.ssm_beta", s.value_heads, s.width)
            matrix(f"{at}.ssm_alpha", s.value_heads, s.width)
            matrix(f"{at}.ssm_out", s.width, values)
            floats(f"{at}.ssm_conv1d.weight", 2 * keys + values, 4)
            floats(f"{at}.ssm_dt.bias", s.value_heads, value=0)
            floats(f"{at}.ssm_a", s.value_heads, value=-0.1)
            floats(f"{at}.ssm_norm.weight", LINEAR_HEAD, value=1)
        for suffix, experts in (("_exps", (s.experts,)), ("_shexp", ())) if s.experts else (("", ()),):
            matrix(f"{at}.ffn_gate{suffix}", *experts, s.feed_forward, s.width)
            matrix(f"{at}.ffn_up{suffix}", *experts, s.feed_forward, s.width)
            matrix(f"{at}.ffn_down{suffix}", *experts, s.width, s.feed_forward, kind=varying)
        if s.experts:
            floats(f"{at}.ffn_gate_inp.weight", s.experts, s.width)
            floats(f"{at}.ffn_gate_inp_shexp.weight", s.width)
    mover = np.zeros((s.width, 2 * s.width))
    mover[np.arange(half), half + np.arange(half)] = LOUD
    writer.add_tensor(f"{at}.nextn.eh_proj.weight", quantised(mover, Type.Q8_0), raw_dtype=Type.Q8_0)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        floats(f"{at}.nextn.{norm}.weight", s.width, value=1)

    _settings(writer, s)
    finish(writer)
    return path


def _settings(writer: gguf.GGUFWriter, s: Shape) -> None:
    writer.add_context_length(262_144)
    writer.add_block_count(s.layers + 1)
    writer.add_nextn_predict_layers(1)
    writer.add_embedding_length(s.width)
    writer.add_feed_forward_length(s.feed_forward)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.kv_heads)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(4)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(LINEAR_HEAD)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(s.value_heads)
    writer.add_ssm_inner_size(s.value_heads * LINEAR_HEAD)
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(s.feed_forward)
        writer.add_expert_shared_feed_forward_length(s.feed_forward)
    add_vocabulary(writer, s.vocabulary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--accuracy", type=float, default=0.76)
    parser.add_argument("--type", default="Q4_K", choices=[each.name for each in Type])
    chosen = parser.parse_args()
    print(write(chosen.path, SHAPES[chosen.shape], chosen.accuracy, kind=Type[chosen.type]))
