"""The families of models that are converted. But for BERT, each is Llama with the few differences in its row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gguf

from echodraft.util.errors import EchodraftError

_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_NORMS_AND_ATTENTION = ("attn_norm", "ffn_norm", *_ATTENTION)
_DENSE = (*_NORMS_AND_ATTENTION, "ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = (*_NORMS_AND_ATTENTION, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_BERT_LAYER = (*_ATTENTION, "attn_output_norm", "ffn_up", "ffn_down", "layer_output_norm")
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


@dataclass(frozen=True)
class Family:
    title: str
    architecture: gguf.MODEL_ARCH
    layer: Sequence[str] = _DENSE  # the weights that each layer must have, by GGUF's names
    # Whether llama.cpp's RoPE turns neighbouring numbers, where that of transformers turns the two halves of a head.
    rotates_neighbours: bool = True
    ties: bool = False  # whether its embeddings are its output matrix too, where config.json does not say
    scales: Mapping[str, str] = field(default_factory=dict)  # GGUF's key for each in config.json
    counts: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, object] = field(default_factory=dict)  # settings that llama.cpp runs only with these values
    is_encoder: bool = False


# By `model_type` in config.json.
FAMILIES = {
    "llama": Family("Llama", gguf.MODEL_ARCH.LLAMA),
    "mistral": Family("Mistral", gguf.MODEL_ARCH.LLAMA),
    "smollm3": Family(
        "SmolLM3", gguf.MODEL_ARCH.SMOLLM3, ties=True, fixed={"no_rope_layer_interval": 4, "use_sliding_window": False}
    ),
    "granite": Family("Granite", gguf.MODEL_ARCH.GRANITE, scales=_GRANITE_SCALES),
    "granitemoe": Family(
        "Granite's experts",
        gguf.MODEL_ARCH.GRANITE_MOE,
        _EXPERTS,
        scales=_GRANITE_SCALES,
        counts={"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"},
    ),
    "qwen2": Family("Qwen2", gguf.MODEL_ARCH.QWEN2, rotates_neighbours=False, fixed={"use_sliding_window": False}),
    "qwen3": Family(
        "Qwen3",
        gguf.MODEL_ARCH.QWEN3,
        (*_DENSE, "attn_q_norm", "attn_k_norm"),
        rotates_neighbours=False,
        fixed={"use_sliding_window": False},
    ),
    "bert": Family(
        "BERT",
        gguf.MODEL_ARCH.BERT,
        _BERT_LAYER,
        rotates_neighbours=False,
        fixed={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
        is_encoder=True,
    ),
}


class NotConverted(EchodraftError):
    """The checkpoint is sound, but of a kind that only llama.cpp's own converter takes."""


def family_of(config: Mapping[str, Any], name: str) -> Family:
    way_out = "Give a GGUF file of it, or use --backend transformers."
    kind = config.get("model_type", "unknown")
    family = FAMILIES.get(str(kind))
    if not family:
        titles = ", ".join(each.title for each in FAMILIES.values())
        raise NotConverted(f"{name} is a {kind!r:.40} model, and only these are converted: {titles}. {way_out}")
    for key, value in {"hidden_act": "silu", **family.fixed}.items():
        if config.get(key, value) != value:
            raise NotConverted(f"{name} has {key} {config[key]!r:.40}, and only {value!r} is converted. {way_out}")
    if is_cross_encoder(config) and not (family.is_encoder and len(config.get("id2label", ())) == 1):
        raise NotConverted(f"{name} is a classifier, and of those only BERT with one score is converted. {way_out}")
    return family


def is_cross_encoder(config: Mapping[str, Any]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())
