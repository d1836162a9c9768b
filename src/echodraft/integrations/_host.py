"""Prompt lookup for a host engine's model."""

from contextlib import suppress

from echodraft.drafting.lookup import Lookup
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError
from echodraft.util.paths import PathLike


def host_tokenizer(model: str | None, backend: str) -> Tokenizer | None:
    """Open the host's tokenizer, if it is on disk and of a kind that we read. Drafting works without one, less well."""
    with suppress(EchodraftError, AttributeError):
        if model and backend == "transformers":
            from echodraft.backends.transformers.tokenizer import TransformersTokenizer

            tokenizer = TransformersTokenizer.load(model, downloads=False)
            return tokenizer if tokenizer.pieces else None  # only a fast tokenizer has them
        if model:
            from echodraft.backends.tokenizers import open_tokenizer

            return open_tokenizer(model)
    return None


def host_lookup(
    tokenizer: Tokenizer | None, static: PathLike | None, dynamic: PathLike | None, saves: bool = True
) -> Lookup:
    """A host's model may be padded to another size than a cache's, so its cache files are taken on trust."""
    return Lookup(static, dynamic, tokenizer=tokenizer, saves=saves, checks_caches=False)
