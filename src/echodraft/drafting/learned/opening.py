"""Finding a model's learned head, and checking that it is this model's."""

from pathlib import Path

from echodraft.backends.base import Backend
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.drafting.heads.opening import comes_with_head
from echodraft.drafting.learned.head_file import read_head, read_label
from echodraft.drafting.learned.source import LearnedHead
from echodraft.drafting.source import Target
from echodraft.models.identity import content_identity
from echodraft.models.learned_heads import installed_head
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import warn_once

NEEDS_OWN_KERNELS = "A learned head needs echodraft's own kernels on the llama.cpp back end, which are not in use."


def takes_learned_head(backend: Backend) -> bool:
    return isinstance(backend, LlamaBackend) and backend.context.hook is not None


def check_is_for(head: Path, model: Path) -> None:
    label = read_label(head)
    if label.model != content_identity(model):
        raise EchodraftError(
            f"The draft head {head} was learned for {label.model_name or 'another model'}, whose content is not that "
            f"of {model}. `echodraft learn` makes one for this model."
        )


def open_learned_head(target: Target) -> LearnedHead | None:
    """A head that was named must work. One that was only found is left out, with a message, if it does not."""
    backend, named = target.backend, target.learned_head
    if isinstance(named, Path):
        return load_learned_head(named, backend)
    if not named or not isinstance(backend, LlamaBackend) or not takes_learned_head(backend):
        return None
    model = backend.context.model
    path = installed_head(model.path, model.header.weight_bytes)
    if not path or comes_with_head(model.path):
        return None
    try:
        return load_learned_head(path, backend)
    except EchodraftError as error:
        warn_once(f"{error} Going on without a draft head.")
        return None


def load_learned_head(path: Path, backend: Backend) -> LearnedHead:
    if not isinstance(backend, LlamaBackend) or not takes_learned_head(backend):
        raise EchodraftError(NEEDS_OWN_KERNELS)
    model = backend.context.model
    check_is_for(path, model.path)
    weights = read_head(path)
    if len(weights.mean) != model.width or weights.tokens.max() >= model.vocabulary_size:
        raise EchodraftError(f"The draft head {path} does not have the shape of {model.path}.")
    head = LearnedHead(weights, backend.context)
    backend.resources.callback(head.close)  # for an engine that is dropped without being closed
    return head
