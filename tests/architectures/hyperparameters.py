"""The settings of a tiny model of each architecture in llama.cpp. Each ignores those that it does not know."""

import numpy as np

WIDTH = 64
HEAD = 32  # the size of an attention head
VOCABULARY = 320

NOT_FOR_TEXT = {
    **dict.fromkeys(["clip", "kokoro", "tiny-voca", "wavtokenizer-dec"], "for images or sound"),
    **dict.fromkeys(["clef", "vllm-decision2"], "a classifier"),
    **dict.fromkeys(["dflash", "eagle3", "gemma4-assistant"], "a draft head"),
    "gptj": "only a name in llama.cpp",
}


def _under(prefix: str, **values: object) -> dict[str, object]:
    return {f"{prefix}.{key}": value for key, value in values.items()}


def _attention(**values: object) -> dict[str, object]:
    return _under("attention", **values)


def _uint64(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.uint64)


_COMMON = {
    "vocab_size": VOCABULARY,
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": 96,
    "block_count": 2,
    "leading_dense_block_count": 1,
    "full_attention_interval": 2,
    "use_parallel_residual": False,
    "logit_scale": 1.0,
    "shortconv.l_cache": 3,
    "rope.dimension_sections": [4, 6, 6, 0],
    **_attention(head_count=2, head_count_kv=2, layer_norm_epsilon=1e-5, layer_norm_rms_epsilon=1e-5),
    **_attention(sliding_window=24, sliding_window_pattern=2, q_lora_rank=32, kv_lora_rank=32),
    # The indexer chooses fewer cells than a sequence has, or its scores would not matter.
    **_under("attention.indexer", head_count=4, key_length=64, top_k=64, block_size=4, local_blocks=1, kpool=4),
    **_under("hyper_connection", count=4, sinkhorn_iterations=2, epsilon=1e-6),
    **_under("ssm", conv_kernel=4, inner_size=128, state_size=32, time_step_rank=4, group_count=2),
    **_under("kda", head_dim=HEAD, safe_gate=True, gate_lower_bound=-5.0),
    **_under("activation", situ_beta=4.0, situ_linear_beta=25.0),
}
_EXPERTS = {
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 96,
    "expert_shared_feed_forward_length": 96,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": True,
    "interleave_moe_layer_step": 2,
}
_LATENT = _attention(head_count_kv=1, key_length=48, value_length=32, key_length_mla=48, value_length_mla=32)
_LATENT["rope.dimension_count"] = 16
_PLAIN_LATENT = _attention(key_length=48, value_length=32) | {"rope.dimension_count": 16}
_FOUR_LAYERS = {"block_count": 4}
_DEEPSEEK4 = {
    **_attention(head_count_kv=1, key_length=HEAD, value_length=HEAD, output_group_count=2, output_lora_rank=32),
    "attention.compress_rope_freq_base": 160000.0,
    "rope.dimension_count": 16,
    "hash_layer_count": 0,
    "swiglu_clamp_exp": 10.0,
    "expert_gating_func": 4,
}
# ggml writes past the end of a head that is shorter than four of its vectors.
_RWKV = {"embedding_length": 128, "wkv.head_size": 64, "time_mix_extra_dim": 32, "time_decay_extra_dim": 32}
_RWKV |= _attention(decay_lora_rank=32, iclr_lora_rank=32, value_residual_mix_lora_rank=32, gate_lora_rank=32)

# Each line gives some architectures more settings. Later lines win.
_PARTICULAR: list[tuple[str, dict[str, object]]] = [
    (
        """afmoe arctic bailingmoe bailingmoe2 bailingmoe3 beam clover_moe cohere2moe dbrx deepseek deepseek2
        deepseek2-ocr deepseek32 deepseek4 deepseek41 dots1 dots3note ernie4_5-moe exaone-moe flint glm-dsa glm4moe
        glm5-next gpt-oss granitehybrid granitemoe grok grovemoe hunyuan-moe hy_v3 hy_v4 inkling2 inkling2_loop
        k2-horizon kimi-k3 kimi-k31 kimi-linear kolibri1 laguna lfm2moe llada-moe llama4 maion-coder maple mellum
        metis16 mimo2 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral4 muse-spark nemotron_h_moe nomic-bert-moe
        olmoe phimoe qwen2moe qwen35moe qwen3moe qwen3next qwen3vlmoe qwen4exp rnd1 smallthinker step35 xing4_0 zaya1
        zonos3""",
        _EXPERTS,
    ),
    (
        """bailingmoe3 deepseek2 deepseek32 dots3note glm-dsa glm5-next hy_v4 kimi-k3 kimi-k31 kimi-linear
        mistral-large4 mistral4 xing4_0""",
        _LATENT,
    ),
    ("minicpm3 plm", _PLAIN_LATENT),
    (
        "afmoe beam gemma3 gemma4 kolibri1 limite llama maion-coder muse-glimmer muse-spark qwen3 ricursive zaya1",
        _attention(head_count=4, key_length=HEAD, value_length=HEAD),
    ),
    (
        """beam cohere2moe domynedge dots3note flint gemma4 granite_swa inkling2 inkling2_loop kolibri1 maple mimo2
        muse-glimmer muse-spark ricursive spark2_5 step35""",
        _attention(sliding_window_pattern=[False, True]),
    ),
    ("granitehybrid jamba lfm2 lfm2moe plamo2", _attention(head_count_kv=[0, 2])),
    ("bailingmoe3 glm5-next kimi-k3 kimi-k31 kimi-linear", _attention(head_count_kv=[0, 1])),
    ("nemotron_h nemotron_h_moe", {"block_count": 3, "feed_forward_length": [0, 0, 96]}),
    ("nemotron_h nemotron_h_moe", _attention(head_count_kv=[0, 2, 0])),
    ("bert jina-bert-v2 jina-bert-v3 nomic-bert nomic-bert-moe", _attention(causal=False)),
    ("t5 t5encoder", _attention(relative_buckets_count=8)),
    ("arwkv7 rwkv6 rwkv6qwen2 rwkv7", _RWKV),
    ("arwkv7 rwkv6qwen2", {"token_shift_count": 1}),
    ("rwkv6 rwkv7", {"token_shift_count": 2}),
    ("jais mpt", _attention(max_alibi_bias=8.0)),
    ("dbrx", _attention(clamp_kqv=8.0)),
    ("apertus", {f"xielu.{key}": 1.0 for key in ("alpha_n", "alpha_p", "beta")} | {"xielu.eps": 1e-7}),
    ("bailingmoe3", {"rope.dimension_sections": [2, 3, 3, 0]}),
    ("beam", {"expert_count": 8, "expert_group_count": 4, "expert_group_used_count": 2}),
    ("deepseek4", _DEEPSEEK4 | _FOUR_LAYERS | _attention(compress_ratios=[0, 0, 4, 128])),
    (
        "deepseek41",
        {
            **_DEEPSEEK4,
            **_attention(compress_ratios=[0, 0, 2, 2, 1, 1], kv_source_layers=[2, 4]),
            **_under("attention.indexer", source_layers=[2, 4, 5], candidate_source_layer=np.int32(4)),
            **_under("attention.indexer", candidate_top_k_blocks=32, candidate_block_size=4),
            **_under("ple", layers=[1], ngram_size=2, heads_per_ngram=2, layer_multipliers=_uint64(7919, 104729)),
            **_under("ple", head_offsets=_uint64(0, 53), head_vocab_sizes=_uint64(53, 59)),
            **_under("engram", pad_token_id=2, token_map=np.arange(VOCABULARY, dtype=np.int32) % 97),
            "embedding_length_per_layer_input": 32,
            "block_count": 6,
        },
    ),
    ("domynedge flint", _attention(rope_pattern=[0, 1])),
    ("domynedge gemma4", _attention(key_length_swa=HEAD, value_length_swa=HEAD)),
    ("domynedge", {"rope.dimension_count_swa": HEAD}),
    ("dots3note", _attention(kv_lora_rank_swa=32, key_length_swa=48, value_length_swa=32)),
    ("dots3note", _attention(key_length_mla_swa=48, value_length_mla_swa=32) | {"rope.freq_base_swa": 1e4}),
    ("dots3note hy_v4", {"attention.indexer.types": [1, 0]}),
    ("gemma3n", {"block_count": 22, "attention.sliding_window_pattern": 5}),  # 20 layers with a cache are fixed
    ("gemma4", _FOUR_LAYERS | _attention(sliding_window_pattern=[True, False] * 2, shared_kv_layers=2)),
    ("gemma4 gemma-embedding2", {"embedding_length_per_layer_input": 32}),
    ("glm5-next", _attention(key_length=32) | {"rope.dimension_count": 0, "attention.indexer.kpool_select_tail": True}),
    ("glm5-next qwen4exp", {"hyper_connection.low_rank": 32, "attention.compress_ratios": [4, 4]}),
    ("granite granite_swa granitehybrid granitemoe graniteswitch minicpm minimax-01", {"residual_scale": 0.7}),
    ("graniteswitch", _under("adapters", count=1, lora_rank=32, token_ids_activate=[40], token_ids_substitute=[41])),
    ("grovemoe", {"expert_group_scale": 1.0, "experts_per_group": 2, "expert_chunk_feed_forward_length": 32}),
    ("hrm_text", _under("hrm", layers_per_stack=1, h_cycles=2, l_cycles=2) | {"block_count": 6}),
    ("hy_v4", {"hyper_connection.magnitude": 2.0, "swiglu_clamp_exp": 10.0}),
    (
        "inkling2 inkling2_loop",
        {
            **_attention(relative_length=4, relative_extent=16, qk_clip=4.0, relative_clip=1.0),
            **_attention(log_scale_floor=4, log_scale_alpha=0.1, sliding_window_pattern=[True, False, True]),
            "block_count": 3,
            "attn_res.block_size": 1,
            "vocab_size_unpadded": VOCABULARY,
            "final_logit_softcapping": 30.0,
        },
    ),
    ("inkling2_loop", _under("loop", start=1, end=2, count=2, gate_rank=8, varying=False)),
    ("k2-horizon", _attention(value_expert_count=2, value_expert_used_count=2)),
    ("kimi-k3 kimi-k31", {"attn_res.block_size": 1, "expert_latent_length": 32}),
    ("lfm3", _attention(head_count_kv=[2, 0, 2], sliding_window_pattern=[False, False, True]) | {"block_count": 3}),
    ("lfm3 muse-spark", {"rope.freq_base_swa": 1e4}),
    (
        "limite",
        {
            **_FOUR_LAYERS,
            **_attention(scale=0.1, xsa_epsilon=1e-4),
            **_under("mudd", feed_forward_length=32, tap_count=2),
            "mudd.tap_indices": np.array([-1, -1, -1, -1, 0, 2, 1, 3], np.int32),
            "final_logit_sigmoid_capping": [23.0, 5.0, 7.5],
        },
    ),
    ("llama4", _FOUR_LAYERS),
    ("maion-coder", _FOUR_LAYERS | _attention(sliding_window_pattern=[True, True, False, False])),
    ("maion-coder metis16 muse-spark zonos3", {"moe_latent_size": 32}),
    ("mamba jamba", {"ssm.group_count": 0}),
    ("maple", {"swiglu_clamp_exp": 7.0}),
    ("mellum", {"expert_gating_func": 1}),
    (
        "metis16",
        {
            **_FOUR_LAYERS,
            **_under("metis", pass_count=2, memory_length=32, route_length=32, continuation_logit_limit=4.0),
            **_attention(pass_lora_rank=8, head_count_kv=[2, 0, 2, 0]),
            "ssm.norm_epsilon": 1e-5,
        },
    ),
    ("minimax-m3", _under("attention.indexer", head_count=2, top_k=16)),
    ("mistral-large4", _FOUR_LAYERS | _attention(rope_pattern=[1, 1, 0, 0], kv_source_map=[0, 1, 2, 2])),
    ("mistral-large4", {"attention.indexer.types": [1, 0, 1, 1]}),
    ("muse-spark", {"post_norm_epsilon": 1e-5, "final_logit_softcapping": 30.0}),
    ("nomic-bert-moe", {"moe_every_n_layers": 2}),
    ("plamo2", {"ssm.group_count": 0}),
    ("qwen3tts", {"vocab_size": 3072}),  # the size of its output is fixed
    ("chameleon", {"vocab_size": 8256}),  # it masks the image tokens, which end at 8196
    (
        "qwen4exp",
        {
            **_under("ple", layers=[0], ngram_size=2, heads_per_ngram=2, conv_kernel=4, eos_token_id=0),
            **_under("ple", layer_multipliers=_uint64(7919, 104729)),
            **_under("ple", head_offsets=_uint64(0, 53), head_vocab_sizes=_uint64(53, 59)),
            "embedding_length_per_layer_input": 32,
        },
    ),
    ("ricursive", {"embedding_scale": 8.0, "swiglu_clamp": [7.0, 0.0]}),
    ("sensenova_u1", {"rope.freq_base_spatial": 1e4}),
    ("zaya1", {"expert_used_count": 1, "ssm.conv_kernel": 2, "router_hidden_size": 32}),
    ("zonos3", {"ssm.group_count": 4}),
]


def settings_of(architecture: str) -> dict[str, object]:
    """Return values by their keys, which leave out the architecture's prefix."""
    settings = dict(_COMMON)
    for names, more in _PARTICULAR:
        if architecture in names.split():
            settings |= more
    return settings
