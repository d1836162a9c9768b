"""The llama.cpp back end."""

import os
import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import OUTPUT_STATES, STOCK_TILE, Backend, Batch, Logits, Output, State, StateIdentity
from echodraft.backends.llama.context_opening import fills_lazily, token_bytes
from echodraft.backends.llama.rollback import Rollback
from echodraft.backends.llama.state_identity import state_identity
from echodraft.backends.threads import ThreadCount, usage


class LlamaBackend(Backend):
    """Get one from `open_llama`."""

    def __init__(self, rollback: Rollback, identity: str, resources: ExitStack) -> None:
        """It takes over the `resources`. Whatever uses its model or its context adds its own, to be freed first."""
        super().__init__()
        self._rollback, self.context, self.resources = rollback, rollback.context, resources
        model, config = self.context.model, self.context.config
        self.identity = identity
        self.vocabulary_size = model.vocabulary_size
        self.slots, self.n_ctx = config.slots, config.n_ctx
        self.max_rows, self.max_outputs = self.context.max_rows, self.context.max_outputs
        self.rewinds, self.window, self.max_draft = rollback.rewinds, rollback.window, rollback.max_draft
        self.tile = 1 if config.kernels.instruction_set or model.on_gpu else STOCK_TILE
        self.threads = config.threads
        self._thread_count: ThreadCount | None = None
        self._free = weakref.finalize(self, _close_in, os.getpid(), resources)
        # Metal aborts at exit unless its buffers were freed. The scheduler has ended its last pass by then.
        self._free.atexit = model.on_gpu

    @cached_property
    def state_identity(self) -> StateIdentity:
        return state_identity(self._rollback)

    def follow_free_cores(self) -> None:
        """From now on, run on fewer threads while other programs keep some cores busy."""
        self._thread_count = ThreadCount(self.threads, usage())

    def promised_bytes(self) -> int:
        """Call this before any request, since it measures in the first slot."""
        if not fills_lazily(self.context.model, self.context.config.kernels):
            return 0
        return token_bytes(self._rollback) * self.n_ctx * self.slots

    def expose_hidden_states(self, layers: Collection[int]) -> None:
        self.context.expose_hidden_states(layers)

    def cache_edge(self, slot: int, length: int) -> int:
        return self.context.cache_edge(slot, length)

    def length(self, slot: int) -> int:
        return self.context.lengths[slot]

    def truncate(self, slot: int, length: int) -> int:
        if length < self.length(slot):
            return self._rollback.rewind(slot, length)
        return self.length(slot)

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int:
        return self.context.state_bytes(slot, checkpoint=checkpoint)

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        buffers = self._rollback.save(slot, checkpoint=checkpoint)
        return State(self.length(slot), sum(map(len, buffers.values())), buffers, checkpoint)

    def restore(self, slot: int, state: State) -> int:
        return self._rollback.restore(slot, state.data, state.length, checkpoint=state.checkpoint)

    def close(self) -> None:
        self._free()

    def _run(self, batch: Batch) -> Output:
        """Not every set of sequences can share one of llama.cpp's batches, so a pass may take several."""
        self._choose_threads(batch)
        self.context.set_adapter_scales(batch.adapter_scales)
        started = usage()
        groups = self._rollback.groups(batch.entries)
        logits: dict[int, Logits] = {}
        hidden: dict[int, dict[int, NDArray[np.float32]]] = {}
        for group in groups:
            padded = self._rollback.run(group)
            outputs = sum(entry.outputs for entry in group)
            group_logits = self.context.logits(outputs)
            output_states = self.context.output_states(outputs) if self.context.exposes_output_states else None
            if group is not groups[-1]:
                group_logits = group_logits.copy()
            sizes = [max(len(entry.tokens), padded) for entry in group]
            group_hidden = self.context.hidden_states(sum(sizes))
            output = row = 0
            for entry, size in zip(group, sizes, strict=True):
                logits[entry.slot] = group_logits[output : output + entry.outputs]
                own_rows = slice(row, row + len(entry.tokens))
                hidden[entry.slot] = {layer: states[own_rows] for layer, states in group_hidden.items()}
                if output_states is not None:
                    hidden[entry.slot][OUTPUT_STATES] = output_states[output : output + entry.outputs]
                output += entry.outputs
                row += size
        if self._thread_count:
            self._thread_count.record(started, usage())
        return Output([logits[entry.slot] for entry in batch.entries], [hidden[entry.slot] for entry in batch.entries])

    def _move_path_to_front(self, slot: int, rows: Sequence[int]) -> None:
        assert self.context.hook
        self.context.hook.move_path_to_front(slot, rows)

    def _choose_threads(self, batch: Batch) -> None:
        if self._thread_count:
            self.threads = self._thread_count.threads
        prefills = any(len(entry.tokens) > max(entry.outputs, 1) for entry in batch.entries)
        batch_threads = self.context.config.engine.batch_threads
        self.context.set_threads(batch_threads if prefills and batch_threads else self.threads)


def _close_in(process: int, resources: ExitStack) -> None:
    """A forked child must not free what its parent has on a GPU."""
    if process == os.getpid():
        resources.close()
