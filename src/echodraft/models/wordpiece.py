"""BERT's WordPiece tokenizer, between the forms of `tokenizer.json` and of GGUF."""

from collections.abc import Collection, Sequence
from typing import Any

LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
# GGUF marks the pieces that begin a word, and tokenizer.json those that go on with one.
_WORD_START, _CONTINUATION = "▁", "##"


def gguf_spelling(piece: str) -> str:
    return piece.removeprefix(_CONTINUATION) if piece.startswith(_CONTINUATION) else _WORD_START + piece


def wordpiece_json(
    names: Sequence[str], control: Collection[str], unknown: int, *, lowercase: bool, strip_accents: bool
) -> dict[str, Any]:
    """Describe the tokenizer of a GGUF file's vocabulary. The text of a control token stays text."""

    def spelling(name: str) -> str:
        if name in control:
            return name
        return name.removeprefix(_WORD_START) if name.startswith(_WORD_START) else _CONTINUATION + name

    pieces = list(map(spelling, names))
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": None,
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": pieces[unknown],
            "continuing_subword_prefix": _CONTINUATION,
            "max_input_chars_per_word": 100,
            "vocab": {piece: token for token, piece in enumerate(pieces)},
        },
    }
