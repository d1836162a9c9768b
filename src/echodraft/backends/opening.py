"""Opening a model with the back end and the kernels that were asked for."""

from functools import partial
from itertools import product
from pathlib import Path

from echodraft.backends.choosing import Candidate, Opened, first_exact, open_candidate
from echodraft.config.engine import EngineConfig
from echodraft.models.finding import find_gguf
from echodraft.util.errors import check_integer
from echodraft.util.machine import usable_cores


def open_backend(
    config: EngineConfig, vocabulary_size: int, head: Path | None = None, draft_model: Path | None = None
) -> Opened:
    """`head` is the file of a draft head, in place of the model's own. A GPU is left room for the `draft_model`."""
    for name in ("threads", "batch_threads"):
        check_integer(config.label(name), getattr(config, name) or 1, 1, max(64, 2 * usable_cores()))
    if config.backend == "transformers":
        return _best(*_transformers(config), config, vocabulary_size)
    from echodraft.backends.llama.gpu_opening import open_on_gpu
    from echodraft.backends.llama.load_params import uses_gpu

    config = config.replace(model=find_gguf(config.model, head=config.head and not head))
    if uses_gpu(config):
        if opened := open_on_gpu(config, vocabulary_size, head or config.head, draft_model):
            return opened
        config = config.replace(gpu_layers=0)
    return _best(*_llama(config, head), config, vocabulary_size)


def _best(candidates: list[Candidate], identity: str, config: EngineConfig, vocabulary_size: int) -> Opened:
    if not config.exact:
        return open_candidate(candidates[0], None, probed=False)
    if candidates[0].own:
        if (opened := open_candidate(candidates[0], None, probed=False)).exact:
            return opened
        opened.backend.close()
    return first_exact(candidates, identity, vocabulary_size)


def _llama(config: EngineConfig, head: Path | None) -> tuple[list[Candidate], str]:
    """List the ways to run the model, the best first, for the CPU."""
    from echodraft.backends.llama.backend import LlamaBackend
    from echodraft.backends.llama.kernels import Kernels, instruction_set
    from echodraft.backends.llama.setup import describe

    kv_types = config.kv_types
    flash = False if config.flash_attn == "off" else None
    choices = []
    own = instruction_set() if config.kernels == "auto" else None
    if own:
        choices.append(Kernels(flash, kv_types, instruction_set=own))
    stock_flash = True if config.flash_attn == "on" else flash
    # Exactness needs separate caches: in a shared one the order of cells, and so of sums, depends on other requests.
    choices.append(Kernels(stock_flash, kv_types, shared_kv=not config.exact))
    if config.exact:
        others = [kv_types] if config.cache_type_k or config.cache_type_v else [("bf16", "bf16"), ("q8_0", "q8_0")]
        for repack, types in product((True, False), others):
            choices.append(Kernels(config.flash_attn != "off", types, repack, shared_kv=False))
    opening = partial(LlamaBackend, config, head=head or config.head)
    candidates = [Candidate(str(each), partial(opening, each), bool(each.instruction_set)) for each in choices]
    return candidates, describe(config, (config.slots or 1) > 1, min(config.n_ctx or 1024, 1024), choices)


def _transformers(config: EngineConfig) -> tuple[list[Candidate], str]:
    from echodraft.backends.transformers.backend import TransformersBackend, describe, load_model

    model = load_model(config.model, config.threads, on_gpu=config.gpu_layers != 0)
    candidate = Candidate(f"{model.dtype} on {model.device}", partial(TransformersBackend, model, config))
    return [candidate], describe(model) + repr((config.slots or 1) > 1)
