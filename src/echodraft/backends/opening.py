"""Opening a model with the back end that was asked for, and choosing its kernels."""

import os
import random
import statistics
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from echodraft.backends.machine import default_threads, usable_cores
from echodraft.decoding.backend import Backend, Feed
from echodraft.decoding.exactness import exact_rows
from echodraft.defaults import KV_TYPE, MOST_CELLS
from echodraft.errors import EchodraftError, check_integer
from echodraft.files import PathLike
from echodraft.models.finding import find_gguf
from echodraft.progress import logger
from echodraft.remembered import recall, remember

BACKENDS = ("llama.cpp", "transformers")
KERNELS = ("auto", "stock")
MAX_SLOTS = 64
_KIND, _TIMED_KIND = "exact-2", "kernels-1"
_TILED = "GGML_CPU_TILED_MM"  # these products round one way for few rows, and another for many
_UNMEASURED = "neon"  # we have never timed these kernels, so each machine does


@dataclass(frozen=True)
class Setup:
    model: PathLike
    backend: str = "llama.cpp"
    n_ctx: int | None = None
    threads: int | None = None
    gpu_layers: int = -1
    slots: int = 1
    exact: bool = False
    kernels: str = "auto"
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    head: bool | Path = True  # whether to use the draft head that comes with the model, or the file of another

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise EchodraftError(f"model must be a path or a Hugging Face name, not {type(self.model).__name__}.")
        if self.backend not in BACKENDS:
            raise EchodraftError(f"backend must be {' or '.join(BACKENDS)}, not {self.backend!r}.")
        if self.kernels not in KERNELS:
            raise EchodraftError(f"kernels must be {' or '.join(KERNELS)}, not {self.kernels!r}.")
        if self.backend != "llama.cpp" and (self.cache_type_k or self.cache_type_v):
            raise EchodraftError("The cache types (-ctk, -ctv) are for the llama.cpp back end only.")
        check_integer("The number of parallel requests (-np)", self.slots, 1, MAX_SLOTS)
        if self.n_ctx is not None and self.n_ctx != 0:
            check_integer("The context length (-c, n_ctx)", self.n_ctx, 2, MOST_CELLS // self.slots)
        check_integer("The number of GPU layers (-ngl, gpu_layers)", self.gpu_layers, -1)
        if self.threads is not None:
            check_integer("The number of threads (-t, threads)", self.threads, 1, max(64, 2 * usable_cores()))


class Opened(NamedTuple):
    backend: Backend
    kernels: str
    exact_rows: int | None
    own_kernels: bool
    exact: bool  # by construction, or as far as the probe can tell

    def report(self) -> dict[str, object]:
        return {"kernels": self.kernels, "exact": self.exact, "head": self.backend.head and self.backend.head.name}

    def summary(self) -> str:
        """Say in one line which kernels run, whether drafting can change the output, and which head is in use."""
        gaps = f" (left to llama.cpp: {', '.join(self.backend.uncovered)})" if self.backend.uncovered else ""
        verdict = "exact" if self.exact else "not exact: at a near tie, drafting can change it. --exact prevents that"
        head = f" Draft head: {self.backend.head.name}." if self.backend.head else ""
        return f"Kernels: {self.kernels}{gaps}. Output is {verdict}.{head}"


class _Candidate(NamedTuple):
    name: str
    open: Callable[[], Backend]
    own: bool = False


def open_backend(setup: Setup, vocabulary_size: int) -> Opened:
    candidates, identity = (_transformers if setup.backend == "transformers" else _llama)(setup)
    if not setup.exact:
        return _opened(candidates[_fastest(candidates, identity, vocabulary_size)], None, probed=False)
    if candidates[0].own:
        if (opened := _opened(candidates[0], None, probed=False)).exact:
            return opened
        opened.backend.close()
    with _without_tiled_products():
        return _probed(candidates, identity, vocabulary_size)


@contextmanager
def _without_tiled_products() -> Iterator[None]:
    """llama.cpp reads this variable once in a process, so it is set only until then, and may come too late."""
    ours = _TILED not in os.environ
    os.environ.setdefault(_TILED, "0")
    try:
        yield
    finally:
        if ours:
            os.environ.pop(_TILED, None)


def _probed(candidates: Sequence[_Candidate], identity: str, vocabulary_size: int) -> Opened:
    """A remembered verdict holds only if a pass still gives the bits that it gave then."""
    if known := recall(_KIND, identity):
        index, rows, bits = known
        opened = _opened(candidates[index], rows, probed=True)
        if bits != _bits(opened.backend, vocabulary_size):
            opened.backend.close()
            known = None
    if not known:
        index, rows = _probe(candidates, vocabulary_size)
        opened = _opened(candidates[index], rows, probed=True)
        remember(_KIND, identity, [index, rows, _bits(opened.backend, vocabulary_size)])
    if rows == 1:
        logger.warning(
            "No settings give bit-equal logits for this model on this machine, so exact mode will not draft."
        )
    return opened


def _bits(backend: Backend, vocabulary_size: int) -> int:
    tokens = random.Random(0).choices(range(vocabulary_size), k=min(16, backend.n_ctx))
    checksum = zlib.crc32(backend.forward([Feed(0, tokens, len(tokens))])[0].tobytes())
    backend.truncate(0, 0)
    return checksum


def _opened(candidate: _Candidate, rows: int | None, *, probed: bool) -> Opened:
    backend = candidate.open()
    return Opened(backend, candidate.name, rows, candidate.own, probed or backend.exact)


def _fastest(candidates: Sequence[_Candidate], identity: str, vocabulary_size: int) -> int:
    if len(candidates) == 1:
        return 0
    if (index := recall(_TIMED_KIND, identity)) not in range(len(candidates)):
        logger.info("Timing echodraft's kernels beside llama.cpp's (once for each model and machine)...")
        times = []
        for candidate in candidates:
            with closing(candidate.open()) as backend:
                times.append(typical_pass_time(backend, vocabulary_size))
        remember(_TIMED_KIND, identity, index := times.index(min(times)))
    return int(index)


def typical_pass_time(backend: Backend, vocabulary_size: int) -> float:
    """Return the geometric mean of the times of a plain pass, a drafted one and a short prompt, each at its best."""
    choose, times = random.Random(0), dict[int, float]()
    for rows in (1, 8, 32) * 3:
        tokens = choose.choices(range(vocabulary_size), k=min(rows, backend.n_ctx))
        started = time.perf_counter()
        backend.forward([Feed(0, tokens, len(tokens))])
        times[rows] = min(times.get(rows, float("inf")), time.perf_counter() - started)
        backend.truncate(0, 0)
    return statistics.geometric_mean(times.values())


def _probe(candidates: Sequence[_Candidate], vocabulary_size: int) -> tuple[int, int | None]:
    """Candidates come fastest first. Take the first that allows useful drafts, or else the one that allows most."""
    logger.info("Probing for bit-equal logits (once for each model and machine)...")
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
    from echodraft.backends.kernels import Kernels, instruction_set
    from echodraft.backends.llama import LlamaBackend, describe
    from echodraft.backends.llama_context import KV_TYPES

    kv_types = (setup.cache_type_k or KV_TYPE, setup.cache_type_v or KV_TYPE)
    for flag, name in zip(("-ctk", "-ctv"), kv_types, strict=True):
        if name not in tuple(KV_TYPES):
            raise EchodraftError(f"The cache type ({flag}) must be one of {', '.join(KV_TYPES)}, not {name!r}.")
    path = find_gguf(setup.model, head=setup.head is True)
    threads = setup.threads or default_threads()
    choices = [Kernels(kv_types=kv_types, shared_kv=not setup.exact)]
    if setup.exact:
        # Separate caches, since in a shared one the order of cells, and so of sums, depends on the other requests.
        others = [kv_types] if setup.cache_type_k or setup.cache_type_v else [("bf16", "bf16"), ("q8_0", "q8_0")]
        choices += [Kernels(True, types, repack, False) for repack in (True, False) for types in others]
    if own := instruction_set() if setup.kernels == "auto" else None:
        ours = Kernels(kv_types=kv_types, instruction_set=own)
        choices = [ours, *choices] if setup.exact or own.startswith(_UNMEASURED) else [ours]

    def open_with(kernels: Kernels) -> Backend:
        return LlamaBackend(
            path,
            n_ctx=setup.n_ctx,
            threads=threads,
            slots=setup.slots,
            gpu_layers=setup.gpu_layers,
            kernels=kernels,
            head=setup.head,
            yields_cores=not setup.threads,
        )

    candidates = [_Candidate(str(each), partial(open_with, each), bool(each.instruction_set)) for each in choices]
    return candidates, describe(
        path, threads, setup.gpu_layers, setup.slots > 1, min(setup.n_ctx or 1024, 1024), choices
    )


def _transformers(setup: Setup) -> tuple[list[_Candidate], str]:
    from echodraft.backends.transformers import TransformersBackend, describe, load_model

    model = load_model(setup.model, setup.threads, on_gpu=setup.gpu_layers != 0)
    backend = partial(TransformersBackend, model, n_ctx=setup.n_ctx, slots=setup.slots)
    return [_Candidate(f"{model.dtype} on {model.device}", backend)], describe(model) + repr(setup.slots > 1)
