"""Opening a model with the back end and the kernels that were asked for."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from echodraft.backends.base import Backend
from echodraft.backends.choosing import Candidate, Opened, first_exact, open_candidate
from echodraft.config.engine import EngineConfig
from echodraft.models.finding import find_gguf
from echodraft.util.errors import check_integer
from echodraft.util.machine import usable_cores
from echodraft.util.stopwatch import Stopwatch

if TYPE_CHECKING:
    from echodraft.backends.llama.kernels import Kernels

_UNPADDED = "Output is not exact: with --no-exact, drafting can change it at a near tie."


def open_backend(
    config: EngineConfig,
    vocabulary_size: int,
    *,
    mtp: bool = False,
    snapshots: int | None = None,
    stopwatch: Stopwatch | None = None,
) -> Opened:
    """On a GPU the result is not yet exact: see `with_padding`. The keywords are those of `open_llama`."""
    for name in ("threads", "batch_threads"):
        check_integer(config.label(name), getattr(config, name) or 1, 1, max(64, 2 * usable_cores()))
    if config.backend == "transformers":
        with (stopwatch or Stopwatch()).step("weights"):
            candidates, identity = _transformers(config)
        return _best(candidates, identity, config, vocabulary_size)
    from echodraft.backends.llama.kernels import gpu_kernels
    from echodraft.backends.llama.load_params import uses_gpu
    from echodraft.backends.llama.opening import open_llama

    config = config.replace(model=find_gguf(config.model))
    opening = partial(open_llama, config, mtp=mtp, snapshots=snapshots, stopwatch=stopwatch)
    if not uses_gpu(config):
        candidates, identity = _llama_on_cpu(config, opening)
        return _best(candidates, identity, config, vocabulary_size)
    kernels = gpu_kernels(config)
    backend = opening(kernels)
    gpus = " and ".join(f"{device.name} ({device.description})" for device in backend.context.model.devices)
    name = f"llama.cpp's on {gpus}; on the CPU, {kernels}"
    return Opened(backend, name, None, bool(kernels.instruction_set), exact=False, promise=_UNPADDED)


def _best(candidates: list[Candidate], identity: str, config: EngineConfig, vocabulary_size: int) -> Opened:
    if not config.exact:
        return open_candidate(candidates[0], None, probed=False)
    if candidates[0].own:
        opened = open_candidate(candidates[0], None, probed=False)
        if opened.exact:
            return opened
        opened.backend.close()
    return first_exact(candidates, identity, vocabulary_size)


def _llama_on_cpu(config: EngineConfig, opening: "Callable[[Kernels], Backend]") -> tuple[list[Candidate], str]:
    """List the ways to run the model, the best first, and name what the choice among them depends on."""
    from echodraft.backends.llama.kernels import Kernels, instruction_set
    from echodraft.backends.llama.setup import describe_setup

    flash = False if config.flash_attn == "off" else None
    choices = []
    own = instruction_set() if config.kernels == "auto" else None
    if own:
        choices.append(Kernels(flash, config.kv_types, instruction_set=own))
    stock_flash = True if config.flash_attn == "on" else flash
    # Exactness needs separate caches: in a shared one the order of cells, and so of sums, depends on other requests.
    choices.append(Kernels(stock_flash, config.kv_types, shared_kv=not config.exact))
    if config.exact:
        names_types = config.cache_type_k or config.cache_type_v
        kv_types = [config.kv_types] if names_types else [("bf16", "bf16"), ("q8_0", "q8_0")]
        for repack, types in product((True, False), kv_types):
            choices.append(Kernels(config.flash_attn != "off", types, repack, shared_kv=False))
    candidates = [Candidate(str(each), partial(opening, each), bool(each.instruction_set)) for each in choices]
    return candidates, describe_setup(config, (config.slots or 1) > 1, min(config.n_ctx or 1024, 1024), choices)


def _transformers(config: EngineConfig) -> tuple[list[Candidate], str]:
    from echodraft.backends.transformers.backend import TransformersBackend, describe, load_model

    model = load_model(config.model, config.threads, on_gpu=config.gpu_layers != 0)
    candidate = Candidate(f"{model.dtype} on {model.device}", partial(TransformersBackend, model, config))
    return [candidate], describe(model) + repr((config.slots or 1) > 1)
