"""Opening the tokenizer that goes with a model and a back end."""

from collections.abc import Mapping
from typing import Any

from echodraft.models.finding import find_gguf
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.paths import PathLike


def open_tokenizer(
    model: PathLike, backend: str = "llama.cpp", *, alone: bool = True, override_kv: Mapping[str, Any] = {}
) -> Tokenizer:
    """Open a model's tokenizer; if it is wanted `alone`, without fetching any weights."""
    if backend == "transformers":
        from echodraft.backends.transformers.tokenizer import TransformersTokenizer

        return TransformersTokenizer.load(model)
    path = find_gguf(model, vocabulary_only=alone)
    from echodraft.backends.llama.tokenizer import LlamaTokenizer
    from echodraft.backends.llama.trial import try_vocabulary

    if alone:  # otherwise the whole model is tried
        try_vocabulary(path)
    return LlamaTokenizer(path, override_kv)
