"""The ways that byte-level BPE tokenizers split text before merging, under llama.cpp's names for them."""

import json
from typing import Any

import tokenizers


def _bytes(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _before_bytes(first: dict[str, Any], use_regex: bool) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": [first, _bytes(use_regex)]}


def _by_pattern(digits: str) -> dict[str, Any]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return _before_bytes(split, use_regex=False)


_SPLITTERS = {
    "smollm": _before_bytes({"type": "Digits", "individual_digits": True}, use_regex=True),
    "gpt-2": _bytes(use_regex=True),
    "llama-bpe": _by_pattern(r"\p{N}{1,3}"),
    "qwen2": _by_pattern(r"\p{N}"),
}
SPLITTER_NAMES = tuple(_SPLITTERS)


def tokenizer_json(splitter: str, vocabulary: dict[str, int], merges: list[str]) -> dict[str, Any]:
    """Describe a byte-level BPE tokenizer in the format of `tokenizer.json`."""
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": _SPLITTERS[splitter],
        "post_processor": None,
        "decoder": _bytes(use_regex=True),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": splitter == "llama-bpe"},
    }


def compiled(description: dict[str, Any]) -> Any:
    """Return a tokenizer that can encode, of a description in the format of `tokenizer.json`."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    # From tokenizers 1.0 on, only a compiled one encodes. transformers still needs the versions before that.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
