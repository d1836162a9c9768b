"""The llama.cpp back end."""

import os
import random
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np

from echodraft.backends.base import STOCK_TILE, BatchEntry, Logits, State, StateIdentity
from echodraft.backends.llama import tuning
from echodraft.backends.llama.context_opening import fills_lazily, open_context, token_bytes
from echodraft.backends.llama.heads.base import LlamaHead
from echodraft.backends.llama.heads.opening import HeadChoice, load_target, open_head
from echodraft.backends.llama.kernels import Kernels
from echodraft.backends.llama.rollback import SNAPSHOTS
from echodraft.backends.llama.setup import describe
from echodraft.backends.llama.state_identity import state_identity
from echodraft.backends.threads import ThreadCount, usage
from echodraft.config.engine import EngineConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger, warn_once

_PROBED_ROWS = 2
_ROUNDING = 0.2  # of the logits' deviation; kernels that round differently in each batch stay well within it


class LlamaBackend:
    def __init__(
        self,
        config: EngineConfig,
        kernels: Kernels = Kernels(),
        head: HeadChoice = False,
        max_rows: int | None = None,
        snapshots: int = SNAPSHOTS,
    ) -> None:
        """`config.model` is a GGUF file. `snapshots` is how far llama.cpp can take a recurrent state back."""
        path, own = Path(config.model), kernels.instruction_set
        repack = kernels.repack and not own
        with ExitStack() as resources:
            model = load_target(path, head, config, repack=repack)
            resources.callback(model.close)
            self._rollback = open_context(model, config, kernels, max_rows, snapshots)
            self._context, chosen = self._rollback.context, self._rollback.context.config
            resources.callback(self._context.close)
            self.slots, self.n_ctx, self.max_rows = chosen.slots, chosen.n_ctx, self._context.max_rows
            self.max_outputs, self.vocabulary_size = self._context.max_outputs, model.vocabulary_size
            self.gpus = [f"{device.name} ({device.description})" for device in model.devices]
            self.slides = bool(model.window)
            self.rewinds, self.window = self._rollback.rewinds, self._rollback.window
            self.max_draft = self._rollback.max_draft
            self.tile = 1 if own or model.on_gpu else STOCK_TILE
            self.threads = self._threads_in_use = chosen.threads
            self._thread_count: ThreadCount | None = None
            self.head: LlamaHead | None = None
            self.fallback_ops: Sequence[str] = self._find_fallback_ops()
            if self.fallback_ops and kernels.flash is False:
                self.fallback_ops = ["attention under -fa off", *self.fallback_ops]
            self.exact = bool(own) and not self.fallback_ops and not model.on_gpu
            if self.slots > 1 and not self._shares_passes():
                if config.slots:
                    warn_once(f"llama.cpp mixes up the sequences of {path.name} in a pass, so one runs at a time.")
                self.slots = 1
            self._tune()
            self.head = open_head(self._rollback, head, resources, repack=repack)
            if self.head and self.head.context.request and self._context.request:
                self.head.context.request.tuning = self._context.request.tuning
            self._free = weakref.finalize(self, _close_in, os.getpid(), resources.pop_all())
        # Metal aborts at exit unless its buffers were freed. The scheduler has ended its last pass by then.
        self._free.atexit = model.on_gpu
        self.identity = describe(config, kernels, bool(chosen.weights), *self.gpus)
        # Only where the number of threads cannot change any bit.
        if config.threads is None and self.exact and self.threads > 1:
            self._thread_count = ThreadCount(self.threads, usage())

    @cached_property
    def state_identity(self) -> StateIdentity:
        return state_identity(self._rollback)

    def promised_bytes(self) -> int:
        """Call this before any request, since it measures in the first slot."""
        chosen = self._context.config
        if not fills_lazily(self._context.model, chosen.kernels):
            return 0
        return token_bytes(self._rollback) * self.n_ctx * self.slots

    def forward(self, entries: Sequence[BatchEntry]) -> list[Logits]:
        rows = sum(len(entry.tokens) for entry in entries)
        if not 0 < rows <= self.max_rows:  # llama.cpp would abort the process
            raise EchodraftError(f"A pass takes 1 to {self.max_rows} tokens, not {rows}.")
        if sum(entry.outputs for entry in entries) > self.max_outputs:
            raise EchodraftError(f"A pass gives at most {self.max_outputs} rows of logits.")
        self._choose_threads(prefills=any(len(entry.tokens) > max(entry.outputs, 1) for entry in entries))
        batches, results, started = self._rollback.batches(entries), {}, usage()
        for batch in batches:
            padded = self._rollback.run(batch)
            logits = self._context.logits(sum(entry.outputs for entry in batch))
            logits = logits if batch is batches[-1] else logits.copy()
            for entry in batch:
                results[entry.slot], logits = logits[: entry.outputs], logits[entry.outputs :]
            if self.head:
                self.head.observe(batch, padded)
        if self._thread_count:
            self._thread_count.record(started, usage())
        return [results[entry.slot] for entry in entries]

    def set_adapter_scales(self, scales: Sequence[float] | None) -> None:
        loaded = [scale for _, scale in self._context.config.adapters]
        self._context.set_adapter_scales(loaded if scales is None else scales)

    def cache_edge(self, slot: int, length: int) -> int:
        return self._context.cache_edge(slot, length)

    def truncate(self, slot: int, length: int) -> int:
        cached = self._context.lengths[slot]
        cached = self._rollback.rewind(slot, length) if length < cached else cached
        if self.head:
            self.head.truncate(slot, cached)
        return cached

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int:
        head_bytes = self.head.state_bytes(slot, checkpoint=checkpoint) if self.head else 0
        return self._context.state_bytes(slot, checkpoint=checkpoint) + head_bytes

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        buffers = self._rollback.save(slot, checkpoint=checkpoint)
        buffers |= self.head.save(slot, checkpoint=checkpoint) if self.head else {}
        return State(self._context.lengths[slot], sum(map(len, buffers.values())), buffers, checkpoint)

    def restore(self, slot: int, state: State) -> int:
        cached = self._rollback.restore(slot, state.data, state.length, checkpoint=state.checkpoint)
        if self.head:
            self.head.restore(slot, state.data if cached else {}, cached, checkpoint=state.checkpoint)
        return cached

    def close(self) -> None:
        self._free()

    def _choose_threads(self, *, prefills: bool) -> None:
        self.threads = self._thread_count.threads if self._thread_count else self.threads
        wanted = (prefills and self._context.config.engine.batch_threads) or self.threads
        if wanted != self._threads_in_use:
            self._threads_in_use = wanted
            for context in (self._context, *([self.head.context] if self.head else [])):
                context.set_threads(wanted)

    def _tune(self) -> None:
        """Give our kernels this machine's best choices. The first model that is fit for it is used to time them."""
        request, model, chosen = self._context.request, self._context.model, self._context.config
        if not request or not (instruction_set := chosen.kernels.instruction_set):
            return
        choose = random.Random(0)

        def run_pass(rows: int) -> None:
            self.forward([BatchEntry(0, choose.choices(range(self.vocabulary_size), k=rows), 1)])
            self.truncate(0, 0)

        best = tuning.remembered_tuning(instruction_set, self.threads)
        streams_weights = chosen.weights and not model.on_gpu and model.multiplied_bytes() >= tuning.LEAST_MODEL_BYTES
        if not best and streams_weights and min(self.n_ctx, self.max_rows) >= tuning.MOST_ROWS:
            logger.info("Tuning the kernels for this machine...")
            best = tuning.tune(request, instruction_set, self.threads, run_pass)
        if best:
            request.tuning = best

    def _shares_passes(self) -> bool:
        """Tell whether a sequence gets the same logits beside another as it gets alone."""
        rows = min(_PROBED_ROWS, self.n_ctx // 2, self.max_rows // 2)
        tokens, results = random.Random(0).choices(range(self.vocabulary_size), k=4 * rows), []
        for slots in ([1], [0, 1]) if rows else ():
            for step in (0, 2):  # a second pass shows what the first has left in memory
                logits = self.forward([BatchEntry(slot, tokens[(step + slot) * rows :][:rows], 1) for slot in slots])
            results.append(logits[-1].copy())
            for slot in slots:
                self.truncate(slot, 0)
        allowed = 0 if self.exact else _ROUNDING
        return not (results and np.abs(results[0] - results[1]).mean() > allowed * results[0].std())

    def _find_fallback_ops(self) -> list[str]:
        """Pack the weights, and show our kernels the model's graphs. Some ops appear only with more rows or slots."""
        if not (request := self._context.request) or self._context.model.on_gpu:
            return []
        rows = min(_PROBED_ROWS, self.n_ctx, self.max_rows)
        slots = range(min(2, self.slots, self.max_rows // rows))
        adapters = self._context.config.adapters
        if adapters:  # one with a scale of 0 is in no graph, and a request may turn it on
            self.set_adapter_scales([1.0] * len(adapters))
        for entries in ([BatchEntry(0, [0], 1)], [BatchEntry(slot, [0] * rows, 1) for slot in slots]):
            self.forward(entries)
            for entry in entries:
                self.truncate(entry.slot, 0)
        if adapters:
            self.set_adapter_scales(None)
        return sorted(request.fallback_ops)


def _close_in(process: int, resources: ExitStack) -> None:
    """A forked child must not free what its parent has on a GPU."""
    if process == os.getpid():
        resources.close()
