"""Tiny random-weight files of today's model families, and of each kind of draft head."""

import gguf
import numpy as np

from random_models.shapes import add_vocabulary, finish

WIDTH = 64
HEAD = 32  # the size of an attention head
VOCABULARY = 300
MASK = 299
_COMMON = {
    "context_length": 8192,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_STATE = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 4}
_STATE["ssm.inner_size"] = 128
_SQUARE = (WIDTH, WIDTH)
_FEED_FORWARD = {"ffn_gate": _SQUARE, "ffn_up": _SQUARE, "ffn_down": _SQUARE}
_PROJECTIONS = {"attn_q": _SQUARE, "attn_k": (HEAD, WIDTH), "attn_v": (HEAD, WIDTH), "attn_output": _SQUARE}
_ATTENTION = _PROJECTIONS | {"attn_q_norm": HEAD, "attn_k_norm": HEAD}
_NORMS = {"attn_norm": WIDTH, "ffn_norm": WIDTH}


def write(path, architecture, settings, tensors, layers, vocabulary=VOCABULARY, seed=0):
    """A tensor is given by its numbers, its shape, or a norm's size. Names without a dot at their end get ".weight"."""
    writer = gguf.GGUFWriter(path, architecture)
    random = np.random.default_rng(seed)
    for key, value in (_COMMON | {"block_count": len(layers)} | settings).items():
        add = {list: writer.add_array, bool: writer.add_bool, float: writer.add_float32, int: writer.add_uint32}[
            type(value)
        ]
        add(f"{architecture}.{key}", value)
    add_vocabulary(writer, vocabulary)
    writer.add_mask_token_id(MASK)
    tensors = dict(tensors)
    for index, layer in enumerate(layers):
        tensors |= {f"blk.{index}.{name}": given for name, given in layer.items()}
    for name, given in tensors.items():
        if isinstance(given, int):
            given = 1 + random.standard_normal(given) / 8
        elif isinstance(given, tuple):
            given = random.standard_normal(given) / np.sqrt(given[-1])
        writer.add_tensor(name[:-1] if name.endswith(".") else f"{name}.weight", given.astype(np.float32))
    finish(writer)
    return path


def _ends(vocabulary=VOCABULARY):
    return {"token_embd": (vocabulary, WIDTH), "output_norm": WIDTH}


def qwen35(path, vocabulary=VOCABULARY, *, model=True, mtp=True, spoil=None):
    """Gated delta rule and attention. Without the `model`, it is a file of just the MTP head, of `mtp` layers."""
    shared = _FEED_FORWARD | {"attn_norm": WIDTH, "post_attention_norm": WIDTH}
    linear = shared | {"attn_qkv": (256, WIDTH), "attn_gate": (128, WIDTH), "ssm_out": (WIDTH, 128), "ssm_norm": 32}
    linear |= {"ssm_beta": (4, WIDTH), "ssm_alpha": (4, WIDTH), "ssm_conv1d": (256, 4), "ssm_dt.bias.": 4}
    linear["ssm_a."] = np.full(4, -0.05)
    full = shared | _ATTENTION | {"attn_q": (2 * WIDTH, WIDTH)}
    head = full | {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": WIDTH, "nextn.hnorm": WIDTH} | (spoil or {})
    settings = _STATE | {"full_attention_interval": 2, "rope.dimension_count": 16, "nextn_predict_layers": int(mtp)}
    settings["rope.dimension_sections"] = [3, 3, 2, 0]
    layers = [linear, full] * 2 if model else [{}] * 4
    layers += [head] * int(mtp)
    return write(path, "qwen35", settings, _ends(vocabulary) | {"output": (vocabulary, WIDTH)}, layers, vocabulary)


def mamba2(path):
    layer = {"attn_norm": WIDTH, "ssm_in": (388, WIDTH), "ssm_conv1d": (256, 4), "ssm_conv1d.bias.": (256,)}
    layer |= {"ssm_dt.bias.": 4, "ssm_a.": np.full((4, 1), -0.05), "ssm_d.": (4, 1), "ssm_norm": (2, 64)}
    layer["ssm_out"] = (WIDTH, 128)
    return write(
        path, "mamba2", _STATE | {"attention.head_count": 0, "attention.head_count_kv": 0}, _ends(), [layer] * 2
    )


def lfm2(path, window=32):
    convolution = {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (3 * WIDTH, WIDTH), "shortconv.out_proj": _SQUARE}
    layers = [_NORMS | _FEED_FORWARD | mixer for mixer in (convolution, _ATTENTION)]
    settings = {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3, "attention.sliding_window": window}
    return write(path, "lfm2", settings, {"token_embd": (VOCABULARY, WIDTH), "token_embd_norm": WIDTH}, layers)


def llama(path, settings=None, tensors=None, seed=0):
    layers = [_NORMS | _FEED_FORWARD | _PROJECTIONS] * 4
    return write(path, "llama", settings or {}, _ends() | (tensors or {}), layers, seed=seed)


def long_rope(path, original=256, settings=None):
    """Phi-3, with other RoPE factors for a context that is longer than the `original`."""
    factors = {"rope_factors_long": np.full(HEAD // 2, 4.0), "rope_factors_short": np.ones(HEAD // 2)}
    layer = _NORMS | _PROJECTIONS | {"ffn_up": (2 * WIDTH, WIDTH), "ffn_down": _SQUARE}
    settings = {"rope.scaling.original_context_length": original, **(settings or {})}
    return write(path, "phi3", settings, _ends() | factors, [layer] * 2)


def alibi(path):
    layer = _NORMS | {"attn_qkv": (3 * 96, 96), "attn_output": (96, 96), "ffn_up": (WIDTH, 96), "ffn_down": (96, WIDTH)}
    settings = {"embedding_length": 96, "attention.head_count": 3, "attention.head_count_kv": 3}
    settings |= {"attention.max_alibi_bias": 8.0, "attention.layer_norm_epsilon": 1e-5}
    layers = [layer | dict.fromkeys(_NORMS, 96)] * 2
    return write(path, "mpt", settings, {"token_embd": (VOCABULARY, 96), "output_norm": 96}, layers)


_GEMMA = {"attention.sliding_window": 16, "attention.sliding_window_pattern": [True, False]}
_GEMMA |= {"attention.key_length_swa": HEAD, "attention.value_length_swa": HEAD}
_FREQUENCIES = {"rope_freqs": np.ones(HEAD // 2)}


def gemma4(path):
    layer = _NORMS | _FEED_FORWARD | _ATTENTION | {"post_attention_norm": WIDTH, "post_ffw_norm": WIDTH}
    settings = _GEMMA | {"embedding_length_per_layer_input": 0}
    return write(path, "gemma4", settings, _ends() | _FREQUENCIES | {"output": (VOCABULARY, WIDTH)}, [layer] * 2)


def assistant(path, own_width=32):
    layer = dict.fromkeys(["attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"], own_width)
    layer |= {
        "attn_q": (WIDTH, own_width),
        "attn_output": (own_width, WIDTH),
        "attn_q_norm": HEAD,
        "layer_output_scale": 1,
    }
    layer |= {"ffn_gate": (WIDTH, own_width), "ffn_up": (WIDTH, own_width), "ffn_down": (own_width, WIDTH)}
    tensors = _FREQUENCIES | {"token_embd": (VOCABULARY, own_width), "output_norm": own_width}
    tensors |= {"nextn.pre_projection": (own_width, 2 * WIDTH), "nextn.post_projection": (WIDTH, own_width)}
    settings = _GEMMA | {"embedding_length": own_width, "embedding_length_out": WIDTH, "nextn_predict_layers": 2}
    return write(path, "gemma4-assistant", settings, tensors, [layer] * 2)


def eagle3(path, target_layers=(1, 2, 3), target_width=WIDTH):
    layer = _NORMS | _FEED_FORWARD | {"attn_norm_2": WIDTH, "attn_output": _SQUARE, "attn_q": (WIDTH, 2 * WIDTH)}
    layer |= dict.fromkeys(["attn_k", "attn_v"], (HEAD, 2 * WIDTH))
    tensors = {"fc": (WIDTH, 3 * target_width), "output_norm": WIDTH, "output": (VOCABULARY, WIDTH)}
    settings = {"target_layers": list(target_layers), "target_hidden_size": target_width}
    return write(path, "eagle3", settings, tensors, [layer], seed=1)


def dflash(path, spoil=None, tensors=None, settings=None):
    tensors = {"fc": (WIDTH, 2 * WIDTH), "enc.output_norm": WIDTH, "output_norm": WIDTH} | (tensors or {})
    layers = [_NORMS | _FEED_FORWARD | _ATTENTION | (spoil or {})] * 2
    return write(path, "dflash", {"target_layers": [1, 3], "block_size": 4} | (settings or {}), tensors, layers, seed=1)


def dspark(path, *, from_anchor=True):
    markov = {"markov_w1": (VOCABULARY, 32), "markov_w2": (VOCABULARY, 32), "conf_proj": (1, WIDTH + 32)}
    settings = {"block_size": 3 if from_anchor else 4, "sample_from_anchor": from_anchor}
    return dflash(path, tensors=markov, settings=settings)


def dflash2(path):
    convolutions = {}
    for part in ("attn", "ffn"):
        convolutions |= {f"{part}_conv_base.": (2, 2, WIDTH), f"{part}_conv_proj": (2 * 2 * 4, WIDTH)}
    pairs = np.random.default_rng(2).standard_normal((2, VOCABULARY, 32)) / 2
    selector = {"selector_predecessor": pairs[0], "selector_successor": pairs[1], "selector_hidden": (32, WIDTH)}
    settings = {"conv_kernel_size": 2, "conv_group_size": WIDTH // 4, "selector_rank": 32, "selector_top_k": 6}
    return dflash(path, convolutions, selector, settings)


def with_head(folder, kind):
    """Return a model's file, and what to give its back end as the head."""
    model, head = folder / "model.gguf", folder / "head.gguf"
    return {
        "MTP": lambda: (qwen35(model), True),
        "MTP file": lambda: (qwen35(model, mtp=False), qwen35(head, model=False)),
        "EAGLE-3": lambda: (llama(model), eagle3(head)),
        "DFlash": lambda: (qwen35(model, mtp=False), dflash(head)),
        "DFlash 2": lambda: (qwen35(model, mtp=False), dflash2(head)),
        "DSpark": lambda: (qwen35(model, mtp=False), dspark(head)),
        "DSpark after an anchor": lambda: (llama(model), dspark(head, from_anchor=False)),
        "Gemma 4 assistant": lambda: (gemma4(model), assistant(head)),
    }[kind]()


HEADS = ("MTP", "MTP file", "EAGLE-3", "DFlash", "DFlash 2", "DSpark", "DSpark after an anchor", "Gemma 4 assistant")
