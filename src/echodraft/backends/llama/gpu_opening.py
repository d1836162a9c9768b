"""Opening a model on a GPU: fitted to its memory and, unless the user declines, with padded passes."""

from contextlib import ExitStack
from pathlib import Path

from echodraft.backends.choosing import Opened
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.fitting import fit
from echodraft.backends.llama.gpu_padding import choose_padding
from echodraft.backends.llama.heads.opening import HeadChoice
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.config.engine import EngineConfig

_UNPADDED = "Output is not exact: with --no-exact, drafting can change it at a near tie."


def open_on_gpu(
    config: EngineConfig, vocabulary_size: int, head: HeadChoice, draft_model: Path | None
) -> Opened | None:
    """Return None if no layer fits."""
    own = instruction_set() if config.kernels == "auto" else None
    padded = config.exact is not False
    flash = {"auto": None, "on": True, "off": False}[config.flash_attn]
    # In a cache that slots share, the order of cells, and so of sums, depends on other requests.
    kernels = Kernels(flash, config.kv_types, shared_kv=not padded, instruction_set=own, padded=padded)
    fitted = fit(config, kernels, head, draft_model)
    if fitted.config.gpu_layers == 0:
        return None
    backend = LlamaBackend(fitted.config, kernels, head, snapshots=fitted.snapshots)
    name = f"llama.cpp's on {' and '.join(backend.gpus)}; on the CPU, {kernels}"
    if not padded:
        return Opened(backend, name, None, bool(own), exact=False, promise=_UNPADDED)
    with ExitStack() as resources:
        resources.callback(backend.close)
        padding, promise = choose_padding(backend, config, vocabulary_size)
        resources.pop_all()
    # A window that is restored lies in other cells, so only a prompt that is prefilled afresh is sure of its bits.
    bypasses_cache = padding.aligns_prefill and backend.slides
    return Opened(backend, name, padding.width if bypasses_cache else None, bool(own), True, padding, promise)
