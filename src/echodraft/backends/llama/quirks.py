"""Architectures that the pinned llama.cpp gets wrong in some of our passes. tests/architectures finds them."""

# Its graph fails an assertion on any file, which ends the process.
ABORTS = {"plm"}
# It has a KV cache and says that it is causal, but gives no logits.
EMBEDS = {"llama-embed"}
# In a KV cache that slots share, dense attention takes the place of the model's sparse attention.
NEEDS_A_CACHE_FOR_EACH_SLOT = {"minimax-m3"}
# Asked for some of a pass's logits, cogvlm gives those of its first rows. Asked for none, chameleon fails an assertion.
NEEDS_EVERY_ROW = {"chameleon", "cogvlm"}
# The image tokens are masked in the first row of logits only.
MASKED_TOKENS = {"chameleon": slice(4, 8196)}
