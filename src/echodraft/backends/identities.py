"""Naming what measurements and saved prompts depend on, so that neither outlives a change."""

import os
import platform
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from echodraft.backends.kernels import ARITHMETIC, Kernels
from echodraft.backends.llama_context import cells_for
from echodraft.backends.machine import default_threads, processor_name
from echodraft.backends.rollback import Rollback
from echodraft.config.engine import EngineConfig
from echodraft.config.model import ModelChanges, Placement
from echodraft.config.settings import Settings
from echodraft.models.convert_version import predecessor_of
from echodraft.models.devices import has_gpu
from echodraft.models.identity import Stamp, content_identity, file_stamp, files_identity
from echodraft.models.llama_library import api
from echodraft.models.splits import parts_of

_ONCE_IGNORED = {"draft_gpu_layers", "op_offload", "ubatch_size"}


def describe(config: EngineConfig, *more: object) -> str:
    """Name everything that could change a pass's speed or its rounding."""
    installed = Path(api.__file__).stat().st_mtime_ns  # one version can be compiled in many ways
    gpu = has_gpu()
    build = (ARITHMETIC, api.__version__, installed, api.llama_print_system_info(), gpu)
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "CUDA_VISIBLE")))
    settings = (
        config.threads or default_threads(),
        _changed(Placement.of(config)),
        _changed(ModelChanges.of(config)),
        more,
    )
    return repr((file_stamp(Path(config.model)), build, switches, platform.node(), processor_name(), settings))


def state_identity(rollback: Rollback) -> str:
    """Name everything that shapes a saved state."""
    context = rollback.context
    return _spell(_Saved.of(rollback), content_identity(context.model.path), context.config.kernels, ARITHMETIC)


def former_identities(rollback: Rollback) -> list[str]:
    """Spell the identities that earlier releases gave to this model's prompt files, whose tokens are still good."""
    engine, kernels = rollback.context.config.engine, rollback.context.config.kernels
    path, saved = Path(engine.model), _Saved.of(rollback)
    content, stamp = content_identity(path), file_stamp(path)
    if predecessor := predecessor_of(files_identity(parts_of(path))):
        stamp = stamp[0], predecessor.size, predecessor.mtime_ns
    runs = [(saved, kernels), (saved, replace(kernels, flash=None))]  # -fa used to be ignored
    if (kernels.instruction_set or "").startswith("neon"):  # on Arm, llama.cpp's kernels ran wherever they were faster
        stock = saved._replace(rollback=saved.rollback.replace("Replay", "Snapshots"))
        runs.append((stock, replace(kernels, flash=None, instruction_set=None)))
    if rollback.context.model.on_gpu:  # passes were not padded, some flags were ignored, and "all" was the default
        placement = Placement.of(engine).but(**Placement().model_dump(include=_ONCE_IGNORED))
        for each, flash in product((placement, placement.but(gpu_layers=None)), (kernels.flash, None)):
            runs.append((saved._replace(placement=_changed(each)), replace(kernels, flash=flash, shared_kv=True)))
    identities = []
    for settings, chosen in runs:
        identities += _spell_as_first_release(engine, stamp, chosen)
        identities += [_spell(settings, content, chosen, each) for each in range(1, ARITHMETIC + 1)]
    return identities


class _Saved(NamedTuple):
    """What shapes a state, beside the weights and the kernels."""

    changes: object
    placement: object
    long_rope: bool
    rollback: str

    @classmethod
    def of(cls, rollback: Rollback) -> "_Saved":
        model, chosen = rollback.context.model, rollback.context.config
        adapters = [(files_identity([path]), scale) for path, scale in chosen.engine.adapters]
        return cls(
            changes=(_changed(ModelChanges.of(chosen.engine).but(lora=[])), adapters),
            placement=model.on_gpu and _changed(Placement.of(chosen.engine)),
            long_rope=cells_for(chosen.n_ctx) > model.short_rope_limit,
            rollback=type(rollback).__name__,
        )


def _spell(saved: _Saved, content: str, kernels: Kernels, arithmetic: int) -> str:
    """Users' files hold a hash of this very text, so a change to it needs the old spelling among the former ones."""
    build = f"{api.__version__!r}, {api.llama_print_system_info()!r}"
    running = f"Kernels({_fields(kernels)}), {arithmetic}, {saved.long_rope}, {saved.rollback!r}"
    return f"({content!r}, {build}, {saved.changes!r}, {saved.placement!r}, ({running}))"


def _spell_as_first_release(config: EngineConfig, stamp: Stamp, kernels: Kernels) -> list[str]:
    model = f"{stamp}, {api.__version__!r}, {-1 if config.gpu_layers is None else config.gpu_layers}"
    return [
        f"({model}, Kernels({_fields(kernels)}, insists={insists}), {packs}, {snapshots})"
        for insists, packs, snapshots in product((False, True), (False, True), (0, 7))
    ]


def _fields(kernels: Kernels) -> str:
    names = ("flash", "kv_types", "repack", "shared_kv", "instruction_set")
    return ", ".join(f"{name}={getattr(kernels, name)!r}" for name in names)


def _changed(settings: Settings) -> dict[str, object]:
    """Defaults are left out, so that an identity survives new settings."""
    return {name: value for name, value in settings if value != type(settings).model_fields[name].default}
