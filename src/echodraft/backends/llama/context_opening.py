"""Making a model's context: of a size that fits, and with the cheapest rollback that works for it."""

import sys
from contextlib import ExitStack, closing
from dataclasses import replace

from echodraft.backends.base import BatchEntry
from echodraft.backends.llama import api, quirks
from echodraft.backends.llama.context import CELL_STEP, Context, ContextConfig, NoContext, cells_for
from echodraft.backends.llama.kernels import Kernels, packed_weights
from echodraft.backends.llama.model import LlamaModel
from echodraft.backends.llama.rollback import SNAPSHOTS, Replay, Rollback, Snapshots
from echodraft.backends.sizing import LEAST_CONTEXT, Footprint, fitted_size, requested_length
from echodraft.config.engine import LONGEST_DRAFT, EngineConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.machine import default_threads

_FOR_ENCODERS = "To embed or rank texts, serve it with --embedding or --rerank, or use echodraft.load_embedder."


def open_context(
    model: LlamaModel, engine: EngineConfig, kernels: Kernels, max_rows: int | None, snapshots: int = SNAPSHOTS
) -> Rollback:
    check_causal(model)
    longest = longest_context(model, engine)
    # Prefill sends the CPU's weights to the GPU from the file, so a packed copy would hold them in memory twice.
    packs = kernels.instruction_set and not (model.on_gpu and engine.op_offload)
    small = replace(
        context_config(model, engine, kernels, max_rows),
        weights=packed_weights(0 if model.on_gpu else model.multiplied_bytes()) if packs else None,
        adapters=[(model.load_adapter(path), scale) for path, scale in engine.adapters],
    )
    n_ctx, slots = fitted_size(engine, longest, lambda: _footprint(model, small), lazy=fills_lazily(model, kernels))
    while True:
        shared_kv = kernels.shared_kv and _may_share_a_cache(model, n_ctx, slots)
        sized = replace(small, n_ctx=n_ctx, slots=slots, kernels=replace(kernels, shared_kv=shared_kv))
        try:
            return _with_rollback(model, sized, snapshots)
        except NoContext:  # a GPU may have less memory than the machine
            if engine.n_ctx is not None or n_ctx <= LEAST_CONTEXT:
                raise
            n_ctx = max(n_ctx // 2, LEAST_CONTEXT)


def longest_context(model: LlamaModel, engine: EngineConfig) -> int:
    """Return the context length before any cut for memory."""
    # GPT-2 and its kin look positions up in a table, and llama.cpp aborts the process at its end.
    longest = requested_length(
        engine, model.trained_context, has_position_table=model.header.has("position_embd.weight")
    )
    # The short factors suit short texts better, so the default keeps to them if they reach far enough. Otherwise it is
    # always past them. Either way, the free memory has no say in which are used.
    if engine.n_ctx is None and model.short_rope_limit >= LEAST_CONTEXT:
        longest = int(min(longest, model.short_rope_limit))
    return longest


def context_config(
    model: LlamaModel, engine: EngineConfig, kernels: Kernels, max_rows: int | None = None
) -> ContextConfig:
    """Describe the smallest context: one slot, and one step of cells."""
    # A processor gains nothing from larger passes, and Ctrl-C and cancellation wait for the one that is running.
    max_rows = max_outputs = max_rows or (engine.ubatch_size if model.on_gpu else 256)
    # A GPU's memory for logits is taken whether it is used or not.
    if model.on_gpu and model.header.architecture not in quirks.NEEDS_EVERY_ROW:
        max_outputs = min(max_rows, LONGEST_DRAFT + (engine.slots or 1))
    threads = engine.threads or default_threads()
    return ContextConfig(engine, CELL_STEP, 1, threads, max_rows, max_outputs, kernels, weights=None)


def fills_lazily(model: LlamaModel, kernels: Kernels) -> bool:
    """Tell whether the KV cache takes memory only as it fills. See `clear` in hook.cpp."""
    return bool(kernels.instruction_set) and not model.on_gpu and sys.platform == "linux"


def token_bytes(rollback: Rollback) -> int:
    """Measure what a token takes in the KV cache, by running two in the first slot, which must be empty."""
    context = rollback.context
    sizes = []
    for _ in range(2):
        rollback.run([BatchEntry(0, [0], 1)])
        size = context.state_bytes(0)
        if context.model.window:  # the layers with a sliding window stop growing
            size -= context.state_bytes(0, checkpoint=True)
        sizes.append(size)
    rollback.rewind(0, 0)
    return sizes[1] - sizes[0]


def _may_share_a_cache(model: LlamaModel, n_ctx: int, slots: int) -> bool:
    """llama.cpp chooses RoPE's factors by the cells of the whole cache, so sharing one must not change that choice."""
    short_alone = cells_for(n_ctx) <= model.short_rope_limit
    long_together = cells_for(n_ctx * slots) > model.short_rope_limit
    if short_alone and long_together:
        return False
    return model.header.architecture not in quirks.NEEDS_A_CACHE_FOR_EACH_SLOT


def _footprint(model: LlamaModel, config: ContextConfig) -> Footprint:
    """Measure in a context of its own. That also packs the weights, so that the free memory is known."""
    rollback = _with_rollback(model, config)
    with closing(rollback.context) as context:
        size = token_bytes(rollback)
        return Footprint(size, bool(context.hook and not context.hook.fallback_ops))


def check_causal(model: LlamaModel) -> None:
    architecture = model.header.architecture
    if architecture in quirks.ABORTS:
        raise EchodraftError(f"{model.path} is a {architecture} model, which this llama.cpp cannot run.")
    sees_ahead = architecture in quirks.EMBEDS or model.setting("attention.causal") == "false"
    if sees_ahead or api.llama_model_has_encoder(model.handle) or api.llama_model_is_diffusion(model.handle):
        raise EchodraftError(f"{model.path} is not a causal language model. {_FOR_ENCODERS}")


def _with_rollback(model: LlamaModel, config: ContextConfig, snapshots: int = SNAPSHOTS) -> Rollback:
    if model.recurrent and config.kernels.instruction_set and not model.on_gpu:
        with ExitStack() as resources:
            context = _causal_context(model, config)
            resources.callback(context.close)
            if context.hook and context.recurrent_memory:
                replay = Replay(context)
                replay.run([BatchEntry(0, [0], 1)])
                replay.rewind(0, 0)
                if context.hook.holds_recurrent_state:
                    resources.pop_all()
                    return replay
    if not model.recurrent:
        return Rollback(_causal_context(model, config))
    with_room = config.max_rows // config.slots - 2  # a pass must have more rows than the states of all its slots
    return Snapshots(_causal_context(model, config, max(min(snapshots, with_room), 0)))


def _causal_context(model: LlamaModel, config: ContextConfig, snapshots: int = 0) -> Context:
    context = Context(model, config, snapshots=snapshots)
    if not context.memory or api.llama_pooling_type(context.handle) > api.LLAMA_POOLING_TYPE_NONE:
        context.close()
        raise EchodraftError(f"{model.path} is not a causal language model: it makes embeddings. {_FOR_ENCODERS}")
    return context
