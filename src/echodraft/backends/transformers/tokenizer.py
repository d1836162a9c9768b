"""A Hugging Face tokenizer, for the transformers back end."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from echodraft.models.convert_sampling import advised_sampling
from echodraft.models.pretrained import from_pretrained
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike

try:
    import transformers
except ImportError:
    raise EchodraftError('The transformers back end is an extra. Install it: pip install ".[transformers]"') from None

# Byte-level vocabularies spell printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any, size: int, end_tokens: Sequence[int | None]) -> None:
        self._tokenizer = tokenizer
        self.size = size
        self.end_tokens = frozenset(token for token in end_tokens if token is not None)
        templates = tokenizer.chat_template
        templates = templates if isinstance(templates, dict) else {"default": templates}
        self.chat_template, self.tool_template = templates.get("default"), templates.get("tool_use")
        self.bos_text, self.eos_text = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._opening = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]

    @classmethod
    def load(cls, model: PathLike, *, downloads: bool = True) -> "TransformersTokenizer":
        config = from_pretrained(transformers.AutoConfig.from_pretrained, model, downloads=downloads).get_text_config()
        tokenizer = from_pretrained(transformers.AutoTokenizer.from_pretrained, model, downloads=downloads)
        generation: dict[str, Any] = {}
        with suppress(EchodraftError):  # not every model has one
            stated = from_pretrained(transformers.GenerationConfig.from_pretrained, model, downloads=downloads)
            generation = stated.to_diff_dict()
        ends = generation.get("eos_token_id") or getattr(config, "eos_token_id", None)
        if not isinstance(ends, list):
            ends = [ends]
        loaded = cls(tokenizer, config.vocab_size, [tokenizer.eos_token_id, *ends])
        loaded.advised_sampling = {key: str(value) for key, value in advised_sampling(generation).items()}
        return loaded

    def encode(self, text: str, *, control: bool = False, start: bool = False) -> list[int]:
        backend = self._reading_controls if control else self._reading_text
        tokens: list[int] = backend.encode(text, add_special_tokens=False).ids
        return self._opening + tokens if start and tokens[:1] != self._opening else tokens

    @cached_property
    def names(self) -> Sequence[str]:
        spelled = {token: name for name, token in self._tokenizer.get_vocab().items()}
        return [spelled.get(token, "") for token in range(self.size)]

    @cached_property
    def pieces(self) -> Sequence[bytes]:
        added = self._tokenizer.added_tokens_decoder
        byte_level = "ByteLevel" in repr(self._tokenizer.backend_tokenizer.decoder)

        def piece(token: int, name: str) -> bytes:
            if token in added:
                return b"" if added[token].special else name.encode()
            if byte_level and all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
            return (
                bytes.fromhex(name[3:5]) if re.fullmatch(r"<0x[0-9A-F]{2}>", name) else name.replace("▁", " ").encode()
            )

        return [piece(token, name) for token, name in enumerate(self.names)]

    @cached_property
    def added_tokens(self) -> Sequence[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if not token.special]

    # Two copies, since the choice is a setting of the object and threads share it.
    @cached_property
    def _reading_controls(self) -> Any:
        return self._copy(controls_are_text=False)

    @cached_property
    def _reading_text(self) -> Any:
        return self._copy(controls_are_text=True)

    def _copy(self, controls_are_text: bool) -> Any:
        original = self._tokenizer.backend_tokenizer
        copy = type(original).from_str(original.to_str())
        copy.no_truncation()
        copy.no_padding()
        copy.encode_special_tokens = controls_are_text
        return copy
