"""Opening a GGUF file as a back end, and finding out by a few passes what it can do."""

import random
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from echodraft.backends.base import Batch, BatchEntry, Logits
from echodraft.backends.llama import tuning
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.context_opening import open_context
from echodraft.backends.llama.header import read_header
from echodraft.backends.llama.kernels import Kernels
from echodraft.backends.llama.model import LlamaModel
from echodraft.backends.llama.rollback import SNAPSHOTS
from echodraft.backends.llama.setup import describe_setup
from echodraft.backends.tree_probe import PROBED_ROWS, runs_trees_exactly
from echodraft.config.engine import EngineConfig
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.progress import logger, warn_once
from echodraft.util.stopwatch import Stopwatch

_TREES_KIND = "trees-1"
_PROBED_ROWS = 2
_ROUNDING = 0.2  # of the logits' deviation; kernels that round differently in each batch stay well within it


def open_llama(
    config: EngineConfig,
    kernels: Kernels = Kernels(),
    *,
    mtp: bool = False,
    max_rows: int | None = None,
    snapshots: int | None = None,
    stopwatch: Stopwatch | None = None,
) -> LlamaBackend:
    """`config.model` is a GGUF file, and `mtp` loads its layers for multi-token prediction too.

    `snapshots` is how far llama.cpp can take a recurrent state back.
    """
    path, step = Path(config.model), (stopwatch or Stopwatch()).step
    with ExitStack() as resources:
        with step("weights"):
            model = LlamaModel(path, read_header(path), config, repack=kernels.repacks_in_llama, mtp=mtp)
            resources.callback(model.close)
        with step("context"):
            rollback = open_context(model, config, kernels, max_rows, SNAPSHOTS if snapshots is None else snapshots)
            resources.callback(rollback.context.close)
        gpus = [device.description for device in model.devices]
        identity = describe_setup(config, kernels, bool(rollback.context.config.weights), *gpus)
        backend = LlamaBackend(rollback, identity, resources.pop_all())
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        with step("plan"):
            backend.fallback_ops = _find_fallback_ops(backend)
            backend.exact = bool(kernels.instruction_set) and not backend.fallback_ops and not model.on_gpu
        with step("probe"):
            if backend.slots > 1 and not _can_share_passes(backend):
                if config.slots:
                    warn_once(f"llama.cpp mixes up the sequences of {path.name} in a pass, so one runs at a time.")
                backend.slots = 1
            if rollback.keeps_paths:
                _allow_trees(backend)
        with step("tuning"):
            _tune(backend)
        on_failure.pop_all()
    # Only where the number of threads cannot change any bit.
    if config.threads is None and backend.exact and backend.threads > 1:
        backend.follow_free_cores()
    return backend


def _find_fallback_ops(backend: LlamaBackend) -> list[str]:
    """Pack the weights, and show our kernels the model's graphs. Some ops appear only with more rows or slots."""
    context = backend.context
    if not context.hook or context.model.on_gpu:
        return []
    rows = min(_PROBED_ROWS, backend.n_ctx, backend.max_rows)
    slots = range(min(2, backend.slots, backend.max_rows // rows))
    # An adapter with a scale of 0 is in no graph, and a request may turn it on.
    scales = (1.0,) * len(context.config.adapters)
    for entries in ([BatchEntry(0, [0], 1)], [BatchEntry(slot, [0] * rows, 1) for slot in slots]):
        backend.forward(Batch(entries, scales))
        for entry in entries:
            backend.truncate(entry.slot, 0)
    context.set_adapter_scales(None)
    ops = sorted(context.hook.fallback_ops)
    if ops and context.config.kernels.flash is False:
        return ["attention under -fa off", *ops]
    return ops


def _can_share_passes(backend: LlamaBackend) -> bool:
    """Tell whether a sequence gets the same logits beside another as it gets alone."""
    rows = min(_PROBED_ROWS, backend.n_ctx // 2, backend.max_rows // 2)
    if not rows:
        return True
    tokens = random.Random(0).choices(range(backend.vocabulary_size), k=4 * rows)

    def second_slots_logits(slots: list[int]) -> Logits:
        for first in (0, 2):  # a second pass shows what the first has left in memory
            entries = [BatchEntry(slot, tokens[(first + slot) * rows :][:rows], 1) for slot in slots]
            logits = backend.forward(Batch(entries)).logits[-1].copy()
        for slot in slots:
            backend.truncate(slot, 0)
        return logits

    alone, shared = second_slots_logits([1]), second_slots_logits([0, 1])
    allowed = 0 if backend.exact else _ROUNDING * alone.std()
    mixes_them_up = np.abs(alone - shared).mean() > allowed  # logits that are no numbers are not evidence of that
    return not mixes_them_up


def _allow_trees(backend: LlamaBackend) -> None:
    """Trees need our kernels for every op that looks at other rows, and a pass that llama.cpp runs in one piece."""
    model, config = backend.context.model, backend.context.config
    if not backend.exact or (backend.slots > 1 and not config.kernels.shared_kv):
        return
    from echodraft._kernels import MOST_TREE_ROWS

    # llama.cpp would give away the first cells of a tree that is as long as the window.
    rows = min(MOST_TREE_ROWS, backend.n_ctx, backend.max_rows, model.window - 1 if model.window else MOST_TREE_ROWS)
    if rows < PROBED_ROWS:
        return
    backend.max_tree_rows = rows
    is_exact = cache_get(_TREES_KIND, backend.identity)
    if is_exact is None:
        is_exact = runs_trees_exactly(backend)
        cache_put(_TREES_KIND, backend.identity, is_exact)
    if not is_exact:
        logger.debug(f"A tree changes the logits of {model.path.name}, so its drafts are chains.")
        backend.max_tree_rows = 0


def _tune(backend: LlamaBackend) -> None:
    """Give our kernels this machine's best choices. The first model that is fit for it is used to time them."""
    hook, model, config = backend.context.hook, backend.context.model, backend.context.config
    instruction_set = config.kernels.instruction_set
    if not hook or not instruction_set:
        return
    choose = random.Random(0)

    def run_pass(rows: int) -> None:
        backend.forward(Batch([BatchEntry(0, choose.choices(range(backend.vocabulary_size), k=rows), 1)]))
        backend.truncate(0, 0)

    best = tuning.cached_tuning(instruction_set, backend.threads)
    streams_weights = config.weights and not model.on_gpu and model.multiplied_bytes() >= tuning.LEAST_MODEL_BYTES
    if not best and streams_weights and min(backend.n_ctx, backend.max_rows) >= tuning.MOST_ROWS:
        logger.info("Tuning the kernels for this machine...")
        best = tuning.tune(hook, instruction_set, backend.threads, run_pass)
    if best:
        hook.tuning = best
