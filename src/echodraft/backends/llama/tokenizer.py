"""The tokenizer inside a GGUF file."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress, repeat
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.llama import api
from echodraft.backends.llama.library import load_model, metadata
from echodraft.backends.llama.load_params import load_params
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import FILE_KEYS
from echodraft.models.convert_version import END_TOKENS_KEY
from echodraft.models.metaspace import PREPEND_SCHEME_KEY, Metaspace
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError

T = TypeVar("T")


class LlamaTokenizer(Tokenizer):
    """Loads the vocabulary alone, so it outlives any engine and needs no weights."""

    def __init__(self, path: Path, override_kv: Mapping[str, Any] = {}) -> None:
        self.path, self._params = path, load_params(EngineConfig(gpu_layers=0, override_kv=dict(override_kv)))
        self._params.vocab_only = True
        self._model = load_model(path, self._params)
        advised = {key: metadata(self._model, f"general.sampling.{key}") for key in FILE_KEYS}
        self.advised_sampling = {key: value for key, value in advised.items() if value}
        weakref.finalize(self, api.llama_model_free, self._model).atexit = False
        self._vocab = api.llama_model_get_vocab(self._model)
        if api.llama_vocab_type(self._vocab) == api.LLAMA_VOCAB_TYPE_NONE:
            raise EchodraftError(f"{path} has no tokenizer, so it cannot generate text.")
        self.size = api.llama_vocab_n_tokens(self._vocab)
        self.end_tokens = frozenset(compress(range(self.size), self._of_each(api.llama_vocab_is_eog)))
        other_ends = (metadata(self._model, END_TOKENS_KEY) or "").split()
        self.end_tokens |= {int(token) for token in other_ends if token.isdecimal() and int(token) < self.size}
        self.chat_template = self._template(None)
        self.tool_template = self._template(b"tool_use")
        marks = {
            "prefix": api.llama_vocab_fim_pre(self._vocab),
            "suffix": api.llama_vocab_fim_suf(self._vocab),
            "middle": api.llama_vocab_fim_mid(self._vocab),
            "repository": api.llama_vocab_fim_rep(self._vocab),
            "separator": api.llama_vocab_fim_sep(self._vocab),
        }
        self.infill_tokens = {role: token for role, token in marks.items() if token >= 0}
        count = ctypes.c_int32()
        suppressed = api.llama_vocab_get_suppress_tokens(self._vocab, count)
        self.suppressed = [token for token in suppressed[: count.value] if 0 <= token < self.size]
        self._prepend_scheme = metadata(self._model, PREPEND_SCHEME_KEY)
        self._bos: int = api.llama_vocab_bos(self._vocab)
        self.bos_text = self._name(self._bos)
        self.eos_text = self._name(api.llama_vocab_eos(self._vocab))

    def encode(self, text: str, *, control: bool = False, start: bool = False) -> list[int]:
        tokens: list[int] = self.encode_array(text, control=control).tolist()
        if start and api.llama_vocab_get_add_bos(self._vocab) and self._bos >= 0 and tokens[:1] != [self._bos]:
            tokens.insert(0, self._bos)
        return tokens

    def encode_array(self, text: str, *, control: bool) -> NDArray[np.int32]:
        if self._prepend_scheme:
            text = self._metaspace.prefixed(text, control=control)
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = np.empty(room, np.int32)
            target = tokens.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
            count = api.llama_tokenize(self._vocab, data, len(data), target, room, False, control)
            if count >= 0:
                return tokens[:count].copy()
            room = -count

    @cached_property
    def names(self) -> Sequence[str]:
        return [name.decode(errors="replace") for name in self._of_each(api.llama_vocab_get_text)]

    @cached_property
    def pieces(self) -> Sequence[bytes]:
        pieces = []
        buffer = ctypes.create_string_buffer(256)
        for token in range(self.size):
            while (length := api.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, False)) < 0:
                buffer = ctypes.create_string_buffer(-length)
            pieces.append(buffer.raw[:length])
        return pieces

    @cached_property
    def added_tokens(self) -> Sequence[str]:
        attributes = np.fromiter(self._of_each(api.llama_vocab_get_attr), int)
        return list(compress(self.names, (attributes & api.LLAMA_TOKEN_ATTR_USER_DEFINED).tolist()))

    @cached_property
    def _metaspace(self) -> Metaspace:
        return Metaspace(self.control_tokens, self.added_tokens, only_first=self._prepend_scheme == "first")

    def _of_each(self, function: Callable[[api.llama_vocab_p, int], T]) -> Iterator[T]:
        return map(function, repeat(self._vocab), range(self.size))

    def _name(self, token: int) -> str:
        return api.llama_vocab_get_text(self._vocab, token).decode(errors="replace") if token >= 0 else ""

    def _template(self, name: bytes | None) -> str | None:
        template = api.llama_model_chat_template(self._model, name)
        return template.decode(errors="replace") if template else None
