"""Naming what a saved state depends on."""

from echodraft.backends.base import StateIdentity
from echodraft.backends.llama import api
from echodraft.backends.llama.format_1_identities import format_1_texts
from echodraft.backends.llama.kernels import ARITHMETIC
from echodraft.backends.llama.rollback import Rollback
from echodraft.config.model import ModelChanges, Placement
from echodraft.models.identity import content_identity, files_identity


def state_identity(rollback: Rollback) -> StateIdentity:
    context = rollback.context
    model, engine, kernels = context.model, context.config.engine, context.config.kernels
    chosen = {
        "content": content_identity(model.path),
        "adapters": [[files_identity([path]), scale] for path, scale in engine.adapters],
        "changes": ModelChanges.of(engine).replace(lora=[]).changed(),
        "long_rope": context.uses_long_rope,
        "kv_types": list(kernels.kv_types),
    }
    build = {
        "llama_cpp": api.VERSION,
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
