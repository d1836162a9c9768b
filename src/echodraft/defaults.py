"""Defaults that the library and the commands share. This module imports nothing, so --help can use it."""

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
N_CTX = 8192  # or what the model was trained for, if that is less
MOST_CELLS = 2**23  # of context, in all slots together
LONGEST_DRAFT = 64
REPEAT_LAST_N = 64  # as in llama.cpp
CACHE_RAM_MIB = 2048
CACHE_DIR_MIB = 8192
KV_TYPE = "f16"
STOCK_TILE = 4  # llama.cpp's own kernels take rows four at a time, and the rest one by one


def longest_draft(rule: str, asked: int | None) -> int:
    """The classic rule does not weigh costs, so it needs a short leash."""
    if asked is not None:
        return asked
    return 8 if rule == "classic" else LONGEST_DRAFT
