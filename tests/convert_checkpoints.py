"""Write tiny random checkpoints with transformers, and convert them with llama.cpp's converter.

Run as `convert_checkpoints.py FOLDER BERT`, with llama.cpp's `conversion` and its own `gguf` first on the path.
For each family it leaves the checkpoint NAME, NAME.gguf, and NAME.npz with some tokens and their logits in
transformers. BERT is a real checkpoint, which becomes BERT.gguf.
"""

import sys
from pathlib import Path

VOCABULARY, TOKENS = 320, 80
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA_RULE = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"] * 2, "full_attention_interval": 2}
_DELTA_RULE |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_DELTA_RULE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN35_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
_NEMOTRON = {"layers_block_type": ["mamba", "attention", "mamba", "moe"], "head_dim": 32, "ssm_state_size": 32}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "n_routed_experts": 4}
_NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
_GRANITE = {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 4, "mamba_d_state": 32, "mamba_chunk_size": 32}
_GRANITE |= {"num_local_experts": 4, "shared_intermediate_size": 64, "position_embedding_type": "nope"}
_GRANITE |= {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
# The class of each family's configuration, and its settings.
FAMILIES = {
    "Qwen3.5": ("Qwen3_5TextConfig", _DELTA_RULE | {"rope_parameters": _QWEN35_ROPE}),
    "Qwen3-Next": ("Qwen3NextConfig", _DELTA_RULE | _QWEN_EXPERTS),
    "LFM2": ("Lfm2Config", _LFM2),
    "Nemotron-H": ("NemotronHConfig", _NEMOTRON),
    "Granite": ("GraniteMoeHybridConfig", _GRANITE),
}
_SCALES = {name: value for name, value in _GRANITE.items() if name.endswith(("multiplier", "scaling"))}
_SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Those that echodraft converts too. Their files are in Q8_0, as ours are.
OURS = {
    "Llama": ("LlamaConfig", {}),
    "Mistral": ("MistralConfig", {"head_dim": 32}),
    "SmolLM3": ("SmolLM3Config", _SPECIAL),
    "dense Granite": ("GraniteConfig", _SCALES),
    "Granite's experts": ("GraniteMoeConfig", _SCALES | {"num_local_experts": 4, "tie_word_embeddings": True}),
    "Qwen2": ("Qwen2Config", {}),
    "Qwen3": ("Qwen3Config", {"head_dim": 32}),
}


def write_checkpoint(folder, config_class, settings):
    import numpy as np
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, config_class)(**_COMMON | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # The first weights that transformers gives are so small that a wrong layer would hardly change the logits.
        for name, weights in model.named_parameters():
            if name.endswith("A_log"):
                weights.uniform_(-4, -2)  # a state that fades slowly
            elif weights.ndim > 1:
                weights.normal_(std=weights.shape[-1] ** -0.5)
            else:
                weights.add_(torch.randn_like(weights) / 8)
        tokens = torch.randint(3, VOCABULARY, (1, TOKENS))
        np.savez(f"{folder}.npz", tokens=tokens[0], logits=model(tokens, use_cache=False).logits[0])
    model.save_pretrained(folder)
    return type(model).__name__


def convert(folder, model_class, file_type):
    import conversion
    import gguf

    from random_models.shapes import add_vocabulary

    converter = conversion.get_model_class(model_class)
    converter.no_mtp = True  # transformers writes no head
    # The converter knows tokenizers by a hash of their output, so it would take only a real one, of 100,000 tokens.
    converter.set_vocab = lambda self: add_vocabulary(self.gguf_writer, VOCABULARY)
    settings = converter.load_hparams(folder, False)
    if (
        "GraniteMoeHybrid" in model_class
    ):  # transformers renames the kinds of layer, and the converter knows the old names
        settings["layer_types"] = _GRANITE["layer_types"]
    converter(folder, gguf.LlamaFileType[file_type], Path(f"{folder}.gguf"), eager=True, hparams=settings).write()


def convert_bert(checkpoint, output):
    import conversion
    import gguf

    conversion.get_model_class("BertModel")(checkpoint, gguf.LlamaFileType.MOSTLY_Q8_0, output, eager=True).write()


if __name__ == "__main__":
    convert_bert(Path(sys.argv[2]), Path(sys.argv[1], "BERT.gguf"))
    for family, described in (FAMILIES | OURS).items():
        checkpoint = Path(sys.argv[1], family)
        convert(checkpoint, write_checkpoint(checkpoint, *described), "MOSTLY_Q8_0" if family in OURS else "ALL_F32")
