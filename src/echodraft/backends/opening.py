"""Opening a model with the back end that was asked for, with exact kernels if those were."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from echodraft.backends.machine import default_threads, usable_cores
from echodraft.backends.models import find_gguf
from echodraft.decoding.backend import Backend
from echodraft.decoding.exactness import exact_rows
from echodraft.defaults import N_CTX
from echodraft.errors import EchodraftError, check_integer
from echodraft.files import PathLike
from echodraft.progress import say
from echodraft.remembered import recall, remember
from echodraft.tokenizer import Tokenizer

BACKENDS = ("llama.cpp", "transformers")
MAX_SLOTS = 64
_KIND = "exact-1"


@dataclass(frozen=True)
class Setup:
    model: PathLike
    backend: str = "llama.cpp"
    n_ctx: int = N_CTX
    threads: int | None = None
    gpu_layers: int = -1
    slots: int = 1
    exact: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise EchodraftError(f"model must be a path or a Hugging Face name, not {type(self.model).__name__}.")
        if self.backend not in BACKENDS:
            raise EchodraftError(f"backend must be {' or '.join(BACKENDS)}, not {self.backend!r}.")
        check_integer("The number of parallel requests (-np)", self.slots, 1, MAX_SLOTS)
        check_integer("The context length (-c, n_ctx)", self.n_ctx, 2, 2**23 // self.slots)
        check_integer("The number of GPU layers (-ngl, gpu_layers)", self.gpu_layers, -1)
        if self.threads is not None:
            check_integer("The number of threads (-t, threads)", self.threads, 1, max(64, 2 * usable_cores()))


class Opened(NamedTuple):
    backend: Backend
    kernels: str
    exact_rows: int | None


class _Candidate(NamedTuple):
    name: str
    open: Callable[[], Backend]


def open_tokenizer(model: PathLike, backend: str = "llama.cpp", *, alone: bool = True) -> Tokenizer:
    """Open a model's tokenizer; if it is wanted `alone`, without fetching any weights."""
    if backend == "transformers":
        from echodraft.backends.transformers_tokenizer import TransformersTokenizer

        return TransformersTokenizer.load(model)
    path = find_gguf(model, vocabulary_only=alone)
    from echodraft.backends.llama_tokenizer import LlamaTokenizer

    return LlamaTokenizer(path)


def open_backend(setup: Setup, vocabulary_size: int) -> Opened:
    candidates, identity = (_transformers if setup.backend == "transformers" else _llama)(setup)
    if not setup.exact:
        return Opened(candidates[0].open(), candidates[0].name, None)
    known = recall(_KIND, identity)
    valid = isinstance(known, list) and len(known) == 2 and known[0] in range(len(candidates))
    index, rows = known if valid and isinstance(known[1], int | None) else _probe(candidates, vocabulary_size)
    remember(_KIND, identity, [index, rows])
    if rows == 1:
        say("No settings give bit-equal logits for this model on this machine, so exact mode will not draft.")
    return Opened(candidates[index].open(), candidates[index].name, rows)


def _probe(candidates: Sequence[_Candidate], vocabulary_size: int) -> tuple[int, int | None]:
    """Candidates come fastest first. Take the first that allows useful drafts, or else the one that allows most."""
    say("Probing for bit-equal logits (once for each model and machine)...")
    best = (0, 1)
    for index, candidate in enumerate(candidates):
        try:
            backend = candidate.open()
        except EchodraftError:
            if index == 0:
                raise
            continue  # not every model and device has every kind of KV cache
        try:
            rows = exact_rows(backend, vocabulary_size)
        finally:
            backend.close()
        if rows is None or rows >= 16:
            return index, rows
        best = max(best, (index, rows), key=lambda pair: pair[1])
    return best


def _llama(setup: Setup) -> tuple[list[_Candidate], str]:
    from echodraft.backends.llama import Kernels, LlamaBackend, describe

    path = find_gguf(setup.model)
    threads = setup.threads or default_threads()
    choices = [Kernels()]
    if setup.exact:
        # llama.cpp reads this once, at its first pass. If that has been, the probe finds out what is still exact.
        os.environ.setdefault("GGML_CPU_TILED_MM", "0")
        # Separate caches, since in a shared one the order of cells, and so of sums, depends on the other requests.
        choices = [Kernels(True, kv, repack, False) for repack in (True, False) for kv in ("bf16", "q8_0")]
        choices.insert(0, Kernels(shared_kv=False))
    common = {"n_ctx": setup.n_ctx, "threads": threads, "slots": setup.slots, "gpu_layers": setup.gpu_layers}
    candidates = [
        _Candidate(str(kernels), partial(LlamaBackend, path, kernels=kernels, **common)) for kernels in choices
    ]
    return candidates, describe(path, threads, setup.gpu_layers, setup.slots > 1, min(setup.n_ctx, 1024), choices)


def _transformers(setup: Setup) -> tuple[list[_Candidate], str]:
    from echodraft.backends.transformers import TransformersBackend, describe, load_model

    model = load_model(setup.model, setup.threads, on_gpu=setup.gpu_layers != 0)
    backend = partial(TransformersBackend, model, n_ctx=setup.n_ctx, slots=setup.slots)
    return [_Candidate(f"{model.dtype} on {model.device}", backend)], describe(model) + repr(setup.slots > 1)
