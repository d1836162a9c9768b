"""Answering a file's rows in shared passes, and writing them in order."""

import hashlib
from pathlib import Path

from echodraft.batch.output import Output, Progress
from echodraft.batch.work import Work
from echodraft.config.model import Rope
from echodraft.config.request import RequestParams
from echodraft.errors import EchodraftError
from echodraft.models.finding import find_gguf
from echodraft.models.identity import content_identity, files_identity
from echodraft.progress import logger, progress
from echodraft.runtime import Runtime

_MOST_SHOWN = 5  # errors; the output has them all
_SHAPING = {
    "chat_template",
    "chat_format",
    "kernels",
    "cache_type_k",
    "cache_type_v",
    "override_kv",
    *Rope.model_fields,
}


def run_identity(runtime: Runtime, source: Path, template: str | None, options: RequestParams) -> str:
    """Hash all that decides the answers. Threads, slots and drafting do not."""
    config, digest = runtime.config, hashlib.sha256()
    with source.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    weights = content_identity(find_gguf(config.model)) if config.backend == "llama.cpp" else str(config.model)
    adapters = [(files_identity([path]), scale) for path, scale in config.adapters]
    model = (weights, adapters, config.model_dump(include=_SHAPING, exclude_defaults=True))
    asked = options.model_dump(exclude={"draft", "cache_prompt", "prediction"}, exclude_unset=True)
    digest.update(ascii((model, template, asked)).encode())
    return digest.hexdigest()[:32]


def run_batch(runtime: Runtime, work: Work, output: Output, identity: str, source: Path) -> Progress:
    done, stamp = output.resume(identity, work.opening, work.count), _stamp(source)
    if done.rows:
        logger.info(f"{done.rows:,} of {work.count:,} rows were answered before.")
    with progress(f"Answering {work.count - done.rows:,} rows", work.count, done.rows) as advance:
        for task in runtime.in_order((task, task.handles) for task in work.tasks(runtime, done.rows)):
            if _stamp(source) != stamp:
                raise EchodraftError(f"{source} was changed while it was being answered.")
            output.add(row := task.finish())
            if row.error and done.failed <= _MOST_SHOWN:
                logger.warning(f"{source}, line {row.line}: {row.error:.200}")
            advance(1)
    return done


def _stamp(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns
