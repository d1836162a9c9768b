"""The llama.cpp back end."""

import os
import platform
import random
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from echodraft.backends import quirks
from echodraft.backends.context import context_length
from echodraft.backends.heads.base import LlamaHead
from echodraft.backends.heads.opening import HeadChoice, load_target, open_head
from echodraft.backends.kernels import Kernels, packed_weights
from echodraft.backends.llama_context import CELL_STEP, Context, ContextConfig
from echodraft.backends.llama_model import LlamaModel
from echodraft.backends.machine import processor_name
from echodraft.backends.rollback import SNAPSHOTS, Replay, Rollback, Snapshots
from echodraft.backends.threads import ThreadCount, usage
from echodraft.decoding.backend import Feed, Logits, State
from echodraft.defaults import STOCK_TILE
from echodraft.errors import EchodraftError
from echodraft.models.identity import content_identity
from echodraft.models.llama_library import api, uses_gpu
from echodraft.progress import warn_once

_PROBED_ROWS = 2
_ROUNDING = 0.2  # of the logits' deviation; kernels that round differently in each batch stay well within it


class LlamaBackend:
    def __init__(
        self,
        path: Path,
        *,
        n_ctx: int | None,
        threads: int,
        slots: int = 1,
        gpu_layers: int = -1,
        kernels: Kernels = Kernels(),
        max_rows: int | None = None,
        head: HeadChoice = False,
        yields_cores: bool = False,
    ) -> None:
        """If it `yields_cores`, it uses fewer threads on a busy machine, provided that this cannot change any bit."""
        # A processor gains nothing from larger passes, and Ctrl-C and cancellation wait for the one that is running.
        max_rows = max_rows or (512 if uses_gpu(gpu_layers) else 256)
        own, repack = kernels.instruction_set, kernels.repack and not kernels.instruction_set
        with ExitStack() as resources:
            model = load_target(path, head, gpu_layers=gpu_layers, repack=repack)
            resources.callback(model.close)
            trained = api.llama_model_n_ctx_train(model.handle)
            # GPT-2 and its kin look positions up in a table, and llama.cpp aborts the process at its end.
            n_ctx = context_length(n_ctx, trained, slots, lambda: model.header.has("position_embd.weight"))
            long_rope = model.uses_long_rope(_cells(n_ctx))
            shared_kv = kernels.shared_kv and long_rope == model.uses_long_rope(_cells(n_ctx * slots))
            shared_kv &= model.header.architecture not in quirks.NEEDS_A_CACHE_FOR_EACH_SLOT
            weights = packed_weights(model.multiplied_bytes()) if own else None
            config = ContextConfig(n_ctx, slots, threads, max_rows, replace(kernels, shared_kv=shared_kv), weights)
            self._rollback = _open_context(model, config)
            self._context = self._rollback.context
            resources.callback(self._context.close)
            self.slots, self.n_ctx, self.max_rows = slots, n_ctx, self._context.max_rows
            self.vocabulary_size = model.vocabulary_size
            self.rewinds, self.remembers = self._rollback.rewinds, self._rollback.remembers
            self.max_draft = self._rollback.max_draft
            self.tile = 1 if own else STOCK_TILE
            self.threads = threads
            self._thread_count: ThreadCount | None = None
            self.head: LlamaHead | None = None
            self.uncovered: Sequence[str] = self._find_uncovered() + ["layers on a GPU"] * (bool(own) and model.on_gpu)
            self.exact = bool(own) and not self.uncovered
            if slots > 1 and not self._shares_passes():
                warn_once(f"llama.cpp mixes up the sequences of {path.name} in a shared pass, so one runs at a time.")
                self.slots = 1
            self.head = open_head(self._rollback, head, resources, gpu_layers=gpu_layers, repack=repack)
            self._free = weakref.finalize(self, resources.pop_all().close)
        self._free.atexit = False  # another thread may still be inside a pass
        self.identity = describe(path, threads, gpu_layers, kernels, bool(weights))
        self._shapes_state = (gpu_layers, config.kernels, long_rope, type(self._rollback).__name__)
        self.former_identities: Sequence[str] = _former_identities(path, gpu_layers, kernels)
        self._thread_count = ThreadCount(threads, usage()) if yields_cores and self.exact and threads > 1 else None

    @cached_property
    def state_identity(self) -> str | None:
        build = (api.__version__, api.llama_print_system_info())
        return repr((content_identity(self._context.model.path), build, self._shapes_state))

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        rows = sum(len(feed.tokens) for feed in feeds)
        if not 0 < rows <= self.max_rows:  # llama.cpp would abort the process
            raise EchodraftError(f"A pass takes 1 to {self.max_rows} tokens, not {rows}.")
        self._follow_thread_count()
        batches, results, started = self._rollback.batches(feeds), {}, usage()
        for batch in batches:
            padded = self._rollback.run(batch)
            logits = self._context.logits(sum(feed.outputs for feed in batch))
            logits = logits if batch is batches[-1] else logits.copy()
            for feed in batch:
                results[feed.slot], logits = logits[: feed.outputs], logits[feed.outputs :]
            if self.head:
                self.head.observe(batch, padded)
        if self._thread_count:
            self._thread_count.record(started, usage())
        return [results[feed.slot] for feed in feeds]

    def truncate(self, slot: int, length: int) -> int:
        held = self._context.lengths[slot]
        held = self._rollback.rewind(slot, length) if length < held else held
        if self.head:
            self.head.truncate(slot, held)
        return held

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int:
        head_bytes = self.head.state_bytes(slot, checkpoint=checkpoint) if self.head else 0
        return self._context.state_bytes(slot, checkpoint=checkpoint) + head_bytes

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        buffers = self._rollback.save(slot, checkpoint=checkpoint)
        buffers |= self.head.save(slot, checkpoint=checkpoint) if self.head else {}
        return State(self._context.lengths[slot], sum(map(len, buffers.values())), buffers, checkpoint)

    def restore(self, slot: int, state: State) -> int:
        held = self._rollback.restore(slot, state.data, state.length, checkpoint=state.checkpoint)
        if self.head:
            self.head.restore(slot, state.data if held else {}, held, checkpoint=state.checkpoint)
        return held

    def close(self) -> None:
        self._free()

    def _follow_thread_count(self) -> None:
        if self._thread_count and self._thread_count.threads != self.threads:
            self.threads = self._thread_count.threads
            for context in (self._context, *([self.head.context] if self.head else [])):
                context.set_threads(self.threads)

    def _shares_passes(self) -> bool:
        """Tell whether a sequence gets the same logits beside another as it gets alone."""
        rows = min(_PROBED_ROWS, self.n_ctx // 2, self.max_rows // 2)
        tokens, results = random.Random(0).choices(range(self.vocabulary_size), k=4 * rows), []
        for slots in ([1], [0, 1]) if rows else ():
            for step in (0, 2):  # a second pass shows what the first has left in memory
                logits = self.forward([Feed(slot, tokens[(step + slot) * rows :][:rows], 1) for slot in slots])
            results.append(logits[-1].copy())
            for slot in slots:
                self.truncate(slot, 0)
        allowed = 0 if self.exact else _ROUNDING
        return not (results and np.abs(results[0] - results[1]).mean() > allowed * results[0].std())

    def _find_uncovered(self) -> list[str]:
        """Pack the weights, and show our kernels the model's graphs. Some ops appear only with more rows or slots."""
        if not (request := self._context.request):
            return []
        rows = min(_PROBED_ROWS, self.n_ctx, self.max_rows)
        slots = range(min(2, self.slots, self.max_rows // rows))
        for feeds in ([Feed(0, [0], 1)], [Feed(slot, [0] * rows, 1) for slot in slots]):
            self.forward(feeds)
            for feed in feeds:
                self.truncate(feed.slot, 0)
        return sorted(request.uncovered)


def describe(path: Path, *settings: object) -> str:
    """Name everything that could change a pass's speed or its rounding."""
    installed = Path(api.__file__).stat().st_mtime_ns  # one version can be compiled in many ways
    build = (api.__version__, installed, api.llama_print_system_info(), api.llama_supports_gpu_offload())
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "CUDA_VISIBLE")))
    return repr((_stamp(path), build, switches, platform.node(), processor_name(), settings))


def _stamp(path: Path) -> tuple[str, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns


def _former_identities(path: Path, gpu_layers: int, kernels: Kernels) -> list[str]:
    """Spell the identities that release 0.1 gave to the prompt files of this model."""
    settings = f"flash={kernels.flash}, kv_types={kernels.kv_types}, repack={kernels.repack}"
    start = f"({_stamp(path)}, {api.__version__!r}, {gpu_layers}, Kernels({settings}, shared_kv={kernels.shared_kv}"
    return [
        f"{start}, instruction_set={kernels.instruction_set!r}, insists={insists}), {packs}, {snapshots})"
        for insists, packs, snapshots in product((False, True), (False, True), (0, 7))
    ]


def _cells(tokens: int) -> int:
    return -(-tokens // CELL_STEP) * CELL_STEP


def _open_context(model: LlamaModel, config: ContextConfig) -> Rollback:
    """Make the model's context, with the cheapest rollback that works for it."""
    if (architecture := model.header.architecture) in quirks.ABORTS:
        raise EchodraftError(f"{model.path} is a {architecture} model, which this llama.cpp cannot run.")
    sees_ahead = architecture in quirks.EMBEDS or model.setting("attention.causal") == "false"
    if sees_ahead or api.llama_model_has_encoder(model.handle) or api.llama_model_is_diffusion(model.handle):
        raise EchodraftError(f"{model.path} is not a causal language model.")
    if model.recurrent and config.kernels.instruction_set and not model.on_gpu:
        with ExitStack() as resources:
            context = _causal_context(model, config)
            resources.callback(context.close)
            if context.request and context.recurrent_memory:
                (replay := Replay(context)).run([Feed(0, [0], 1)])
                replay.rewind(0, 0)
                if context.request.holds_recurrent_state:
                    resources.pop_all()
                    return replay
    if not model.recurrent:
        return Rollback(_causal_context(model, config))
    return Snapshots(_causal_context(model, config, SNAPSHOTS * (config.max_rows > (SNAPSHOTS + 1) * config.slots)))


def _causal_context(model: LlamaModel, config: ContextConfig, snapshots: int = 0) -> Context:
    context = Context(model, config, snapshots=snapshots)
    if not context.memory or api.llama_pooling_type(context.handle) > api.LLAMA_POOLING_TYPE_NONE:
        context.close()
        raise EchodraftError(f"{model.path} is not a causal language model: it makes embeddings or ranks texts.")
    return context
