"""Naming what a saved state depends on."""

from echodraft.backends.format_1_identities import format_1_texts
from echodraft.backends.kernels import ARITHMETIC
from echodraft.backends.rollback import Rollback
from echodraft.config.model import ModelChanges, Placement
from echodraft.decoding.backend import StateIdentity
from echodraft.models.identity import content_identity, files_identity
from echodraft.models.llama_library import api


def state_identity(rollback: Rollback) -> StateIdentity:
    context = rollback.context
    model, engine, kernels = context.model, context.config.engine, context.config.kernels
    chosen = {
        "content": content_identity(model.path),
        "adapters": [[files_identity([path]), scale] for path, scale in engine.adapters],
        "changes": ModelChanges.of(engine).but(lora=[]).changed(),
        "long_rope": context.uses_long_rope,
        "kv_types": list(kernels.kv_types),
    }
    build = {
        "llama_cpp": api.__version__,
        "features": api.llama_print_system_info().decode(),
        "gpus": [device.description for device in model.devices],
        "placement": Placement.of(engine).changed() if model.on_gpu else {},
        "arithmetic": ARITHMETIC,
        "instruction_set": kernels.instruction_set,
        "flash_attention": kernels.flash,
        "repacked": kernels.repack,
        "shared_cache": kernels.shared_kv,
        "padded": kernels.padded,
        "rollback": rollback.name,
    }
    return StateIdentity(chosen, build, format_1_texts(context))
