"""Naming what measurements and saved prompts depend on, so that neither outlives a change."""

import os
import platform
from itertools import product
from pathlib import Path

from echodraft.backends.kernels import ARITHMETIC, Kernels
from echodraft.backends.llama_context import cells_for
from echodraft.backends.machine import default_threads, processor_name
from echodraft.backends.rollback import Rollback
from echodraft.config.engine import EngineConfig
from echodraft.config.model import ModelChanges, Placement
from echodraft.config.settings import Settings
from echodraft.models.identity import content_identity, files_identity
from echodraft.models.llama_library import api


def describe(config: EngineConfig, *more: object) -> str:
    """Name everything that could change a pass's speed or its rounding."""
    installed = Path(api.__file__).stat().st_mtime_ns  # one version can be compiled in many ways
    build = (ARITHMETIC, api.__version__, installed, api.llama_print_system_info(), api.llama_supports_gpu_offload())
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "CUDA_VISIBLE")))
    settings = (
        config.threads or default_threads(),
        _changed(Placement.of(config)),
        _changed(ModelChanges.of(config)),
        more,
    )
    return repr((_stamp(Path(config.model)), build, switches, platform.node(), processor_name(), settings))


def state_identity(rollback: Rollback) -> str:
    """Name everything that shapes a saved state."""
    model, chosen = rollback.context.model, rollback.context.config
    adapters = [(files_identity([path]), scale) for path, scale in chosen.engine.adapters]
    changes = (_changed(ModelChanges.of(chosen.engine).but(lora=[])), adapters)
    placement = model.on_gpu and _changed(Placement.of(chosen.engine))
    running = (chosen.kernels, ARITHMETIC, cells_for(chosen.n_ctx) > model.short_rope_limit, type(rollback).__name__)
    return repr(
        (content_identity(model.path), api.__version__, api.llama_print_system_info(), changes, placement, running)
    )


def former_identities(config: EngineConfig, kernels: Kernels) -> list[str]:
    """Spell the identities that release 0.1 gave to the prompt files of this model."""
    settings = f"flash={kernels.flash}, kv_types={kernels.kv_types}, repack={kernels.repack}"
    model = (
        f"{_stamp(Path(config.model))}, {api.__version__!r}, {-1 if config.gpu_layers is None else config.gpu_layers}"
    )
    start = f"({model}, Kernels({settings}, shared_kv={kernels.shared_kv}"
    return [
        f"{start}, instruction_set={kernels.instruction_set!r}, insists={insists}), {packs}, {snapshots})"
        for insists, packs, snapshots in product((False, True), (False, True), (0, 7))
    ]


def _changed(settings: Settings) -> dict[str, object]:
    """Defaults are left out, so that an identity survives new settings."""
    return {name: value for name, value in settings if value != type(settings).model_fields[name].default}


def _stamp(path: Path) -> tuple[str, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns
