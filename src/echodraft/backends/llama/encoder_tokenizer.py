"""The tokenizer of a model that embeds or ranks texts: it also knows the marks around a text, and around a pair."""

import ctypes
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from echodraft.backends.llama import api
from echodraft.backends.llama.library import metadata
from echodraft.backends.llama.tokenizer import LlamaTokenizer
from echodraft.models.splitters import compiled
from echodraft.models.wordpiece import LOWERCASE_KEY, STRIP_ACCENTS_KEY, wordpiece_json

_MOST_MARKS = 8


class EncoderTokenizer(LlamaTokenizer):
    def __init__(self, path: Path, override_kv: Mapping[str, Any] = {}) -> None:
        super().__init__(path, override_kv)
        self.is_wordpiece = api.llama_vocab_type(self._vocab) == api.LLAMA_VOCAB_TYPE_WPM
        buffer = (ctypes.c_int32 * _MOST_MARKS)()
        count = api.llama_tokenize(self._vocab, b"", 0, buffer, _MOST_MARKS, True, False)
        marks: list[int] = buffer[:count]
        self.opening = marks[:1] if self.is_wordpiece or api.llama_vocab_get_add_bos(self._vocab) else []
        self.closing = marks[len(self.opening) :]
        self.between = list(self.closing)  # a query and its document
        if not self.is_wordpiece and api.llama_vocab_get_add_sep(self._vocab):
            self.between.append(api.llama_vocab_sep(self._vocab))
        self.pair_template = self._template(b"rerank")

    def encode(self, text: str, *, control: bool = False, start: bool = False) -> list[int]:
        """`start` adds the marks at both ends."""
        if self.is_wordpiece and not control:
            tokens = list(self._wordpiece.encode(text, add_special_tokens=False).ids)
        else:
            tokens = super().encode(text, control=control)
        return [*self.opening, *tokens, *self.closing] if start else tokens

    def encode_templated(self, query: str, document: str) -> list[int]:
        """Fill in `pair_template`. Only the template's own control tokens are read as such."""
        texts, tokens = {"{query}": query, "{document}": document}, []
        for part in self._template_parts:
            if part in self.control_tokens:
                tokens.append(self.control_tokens[part])
            else:
                tokens += self.encode(re.sub(r"\{query}|\{document}", lambda found: texts[found[0]], part))
        return tokens

    @cached_property
    def _template_parts(self) -> list[str]:
        template = self.pair_template or ""
        used = sorted((name for name in self.control_tokens if name in template), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, used))})", template) if used else [template]
        return [part for part in parts if part]

    @cached_property
    def _wordpiece(self) -> Any:
        """llama.cpp's own WordPiece keeps only the first letter of each Korean syllable, so this is Hugging Face's."""
        lowercase = metadata(self._model, LOWERCASE_KEY) != "false"
        strip_accents = {"true": True, "false": False}.get(metadata(self._model, STRIP_ACCENTS_KEY) or "", lowercase)
        unknown = int(metadata(self._model, "tokenizer.ggml.unknown_token_id") or 100)  # llama.cpp's default
        control = {*self.control_tokens, self.names[unknown]}
        return compiled(wordpiece_json(self.names, control, unknown, lowercase=lowercase, strip_accents=strip_accents))
