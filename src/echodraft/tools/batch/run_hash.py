"""Hashing what decides a model's answers, so that a resumed run never mixes the answers of two set-ups."""

import hashlib
import json
from pathlib import Path

from echodraft.config.engine import EngineConfig
from echodraft.config.model import Fitting, Placement, Rope
from echodraft.config.request import RequestParams
from echodraft.models.finding import find_gguf
from echodraft.models.identity import content_identity, files_identity
from echodraft.util.hashing import file_sha256

# Every other setting of the engine counts, so a new one is safe until it is listed here.
_SPEED_ONLY = {
    *("slots", "threads", "batch_threads", "cache_ram", "cache_dir", "cache_dir_size"),
    *("head", "draft_model", "rule", "max_draft", "general_corpus", "static", "dynamic"),
    *Placement.model_fields,  # it moves only a GPU's rounding, and a run that was out of memory needs to change it
    *Fitting.model_fields,
}
_COUNTED_BY_CONTENT = {"model", "lora", "chat_template_file"}
_SPEED_ONLY_OPTIONS = {"draft", "cache_prompt", "prediction"}
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model")
_VERSION_1_SETTINGS = {
    *("chat_template", "chat_format", "kernels", "cache_type_k", "cache_type_v", "override_kv"),
    *Rope.model_fields,
}


def answers_identity(config: EngineConfig, options: RequestParams, *more: object) -> str:
    """Hash the model, the settings and `more`. The context is left to the caller, since it may follow the memory."""
    left_out = {*_SPEED_ONLY, *_COUNTED_BY_CONTENT, "n_ctx"}
    facts = [
        _weights(config),
        _adapters(config),
        config.model_dump(exclude=left_out, exclude_defaults=True),
        options.model_dump(exclude=_SPEED_ONLY_OPTIONS, exclude_unset=True),
        *more,
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def version_1_identity(config: EngineConfig, options: RequestParams, source: Path, template: str | None) -> str:
    """Return the hash that a progress file of version 1 has for this run."""
    settings = config.model_dump(include=_VERSION_1_SETTINGS, exclude_defaults=True)
    request = options.model_dump(exclude=_SPEED_ONLY_OPTIONS, exclude_unset=True)
    weights = _weights(config) if config.backend == "llama.cpp" else str(config.model)
    digest = file_sha256(source)
    digest.update(ascii(((weights, _adapters(config), settings), template, request)).encode())
    return digest.hexdigest()[:32]


def _weights(config: EngineConfig) -> str:
    if config.backend == "llama.cpp":
        return content_identity(find_gguf(config.model))
    folder = Path(config.model).expanduser()
    if folder.is_dir():
        return files_identity(sorted(file for file in folder.iterdir() if file.suffix in _CHECKPOINT_SUFFIXES))
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(str(config.model), "config.json")
    commit = Path(cached).parent.name if isinstance(cached, str) else ""
    return f"{config.model}@{commit}"


def _adapters(config: EngineConfig) -> list[tuple[str, float]]:
    return [(files_identity([path]), scale) for path, scale in config.adapters]
