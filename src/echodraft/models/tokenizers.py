"""Opening the tokenizer that goes with a model and a back end."""

from collections.abc import Mapping
from typing import Any

from echodraft.files import PathLike
from echodraft.models.finding import find_gguf
from echodraft.tokenizer import Tokenizer


def open_tokenizer(
    model: PathLike, backend: str = "llama.cpp", *, alone: bool = True, override_kv: Mapping[str, Any] = {}
) -> Tokenizer:
    """Open a model's tokenizer; if it is wanted `alone`, without fetching any weights."""
    if backend == "transformers":
        from echodraft.models.transformers_tokenizer import TransformersTokenizer

        return TransformersTokenizer.load(model)
    path = find_gguf(model, vocabulary_only=alone)
    from echodraft.models.llama_tokenizer import LlamaTokenizer
    from echodraft.models.trial import try_vocabulary

    if alone:  # otherwise the whole model is tried
        try_vocabulary(path)
    return LlamaTokenizer(path, override_kv)
