"""Running one pass of a model in a second process, to learn whether llama.cpp crashes on it, and why."""

from contextlib import closing
from functools import partial
from pathlib import Path

from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama import trial
from echodraft.backends.llama.kernels import Kernels
from echodraft.backends.llama.opening import open_llama
from echodraft.backends.llama.setup import describe_setup
from echodraft.config.engine import EngineConfig
from echodraft.config.model import ModelChanges
from echodraft.drafting.heads.opening import open_head, uses_mtp_layers
from echodraft.drafting.source import HeadChoice
from echodraft.models.finding import find_head
from echodraft.models.identity import file_stamp

_CONTEXT = 16


def try_model(path: Path, config: EngineConfig, head: HeadChoice) -> None:
    """Raise an error if llama.cpp would end the process on this file, as `config` changes it."""
    small = EngineConfig(model=path, n_ctx=_CONTEXT, slots=1, threads=1, gpu_layers=0)
    small = small.replace(**ModelChanges.of(config).given())
    # These kernels read the weights where they are mapped, so the trial copies none.
    kernels = Kernels(False if config.flash_attn == "off" else None, config.kv_types, repack=False)
    files = [find_head(path) if head is True else head, *(adapter for adapter, _ in config.adapters)]
    stamps = [file_stamp(file) for file in files if isinstance(file, Path) and file.is_file()]
    identity = describe_setup(small, kernels, head, stamps)
    trial.check(path, partial(_run, small, kernels, head), identity, partial(_advice, small, kernels, head))


def _run(config: EngineConfig, kernels: Kernels, head: HeadChoice) -> None:
    trial.use_vocabulary(Path(config.model), config.override_kv)
    with closing(open_llama(config, kernels, mtp=uses_mtp_layers(Path(config.model), head))) as backend:
        open_head(backend, head)
        backend.forward(Batch([BatchEntry(0, [0, 0], 2)]))


def _advice(config: EngineConfig, kernels: Kernels, head: HeadChoice) -> str:
    """Find what is at fault, by trying the model without it."""
    changes = [ModelChanges.label(name) for name, value in ModelChanges.of(config) if value]
    unchanged = config.replace(**dict(ModelChanges()))
    if changes and trial.run_apart(partial(_run, unchanged, kernels, head)).passed:
        return f"It runs without {' and '.join(changes)}, so check that."
    if head and trial.run_apart(partial(_run, config, kernels, False)).passed:
        way_out = "Give --no-head" if head is True else "Leave out -md"
        return f"The cause is its draft head. {way_out} to run without one."
    return trial.DAMAGED
