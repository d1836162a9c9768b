"""Tiny random-weight models of each kind of memory, for the real libraries."""

import gguf
import numpy as np

WIDTH = 64
VOCABULARY = 259
WINDOW = 8
LAYERS = 2
KINDS = ("attention", "sliding", "recurrent", "hybrid")
ARCHITECTURES = {"attention": "llama", "sliding": "gemma2", "recurrent": "mamba", "hybrid": "lfm2", "positions": "gpt2"}


def write_gguf(path, kind, more=lambda writer: None, added=()):
    """`more` adds metadata through the writer, and `added` are tokens to follow the bytes in the vocabulary."""
    writer = gguf.GGUFWriter(path, ARCHITECTURES[kind])
    random = np.random.default_rng(0)

    def matrix(name, *shape):
        writer.add_tensor(name, (random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32))

    def norm(name, size=WIDTH):
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
        if kind == "positions":
            matrix(f"{name}.bias", size)

    _write_shape(writer, kind, added)
    more(writer)
    matrix("token_embd.weight", VOCABULARY + len(added), WIDTH)
    norm("token_embd_norm" if kind == "hybrid" else "output_norm")
    if kind == "positions":
        matrix("position_embd.weight", 2048, WIDTH)
    for layer in range(LAYERS):
        block = f"blk.{layer}"
        norm(f"{block}.attn_norm")
        if kind == "recurrent":
            shapes = {"in": (256, WIDTH), "conv1d": (128, 4), "x": (40, 128), "dt": (128, 8), "out": (WIDTH, 128)}
            for name, shape in shapes.items():
                matrix(f"{block}.ssm_{name}.weight", *shape)
            for name in ("conv1d.bias", "dt.bias", "d"):
                matrix(f"{block}.ssm_{name}", 128)
            writer.add_tensor(f"{block}.ssm_a", np.full((128, 16), -0.1, np.float32))
            continue
        if kind == "positions":
            norm(f"{block}.ffn_norm")
            for name, rows in {"attn_qkv": 3 * WIDTH, "attn_output": WIDTH, "ffn_up": WIDTH, "ffn_down": WIDTH}.items():
                matrix(f"{block}.{name}.weight", rows, WIDTH)
                matrix(f"{block}.{name}.bias", rows)
            continue
        if kind == "hybrid" and layer == 0:
            for name, shape in {"conv": (WIDTH, 3), "in_proj": (3 * WIDTH, WIDTH), "out_proj": (WIDTH, WIDTH)}.items():
                matrix(f"{block}.shortconv.{name}.weight", *shape)
        else:
            for name in ("q", "k", "v", "output"):
                matrix(f"{block}.attn_{name}.weight", WIDTH, WIDTH)
            if kind == "hybrid":
                norm(f"{block}.attn_q_norm", WIDTH // 2)
                norm(f"{block}.attn_k_norm", WIDTH // 2)
        for name in ("gate", "up", "down"):
            matrix(f"{block}.ffn_{name}.weight", WIDTH, WIDTH)
        norm(f"{block}.ffn_norm")
        if kind == "sliding":
            norm(f"{block}.post_attention_norm")
            norm(f"{block}.post_ffw_norm")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _write_shape(writer, kind, added):
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(0 if kind == "recurrent" else WIDTH)
    writer.add_head_count(0 if kind == "recurrent" else 2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)
    if kind == "sliding":
        writer.add_sliding_window(WINDOW)
    elif kind == "hybrid":
        writer.add_head_count_kv([0, 2])
        writer.add_shortconv_l_cache(3)
    elif kind == "recurrent":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(128)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(8)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *added])
    writer.add_token_scores([0.0] * (VOCABULARY + len(added)))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.USER_DEFINED] * len(added)]
    )


def torch_model(kind):
    import torch
    import transformers

    common = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "initializer_range": 0.2}
    attention = {**common, "intermediate_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = {
        "attention": lambda: transformers.LlamaConfig(**attention),
        "sliding": lambda: transformers.MistralConfig(**attention, sliding_window=WINDOW),
        "recurrent": lambda: transformers.MambaConfig(**common),
        "hybrid": lambda: transformers.Lfm2Config(**attention, layer_types=["conv", "full_attention"]),
    }[kind]()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
