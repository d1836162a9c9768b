"""One llama.cpp context: its passes, and the sequences in its memory."""

import ctypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import OUTPUT_STATES, BatchEntry, HiddenStates, NoRoom, PassFailed
from echodraft.backends.llama import api, quirks
from echodraft.backends.llama.kernels import Kernels, enabled_for_thread
from echodraft.backends.llama.library import first_cause, logged_errors
from echodraft.backends.llama.model import LlamaModel
from echodraft.config.engine import KV_TYPE, EngineConfig
from echodraft.config.model import Rope
from echodraft.util.errors import EchodraftError
from echodraft.util.progress import logger

if TYPE_CHECKING:
    from echodraft._kernels import PackedWeights

# The types that llama.cpp offers for the KV cache, and ggml's numbers for them.
KV_TYPES = {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2, "q4_1": 3, "iq4_nl": 20, "q5_0": 6, "q5_1": 7}
_ROPE_SCALINGS = {"none": 0, "linear": 1, "yarn": 2}
CELL_STEP = 256  # llama.cpp rounds a KV cache up to a multiple of this
_WRITE_ORDER = "ages"  # the name of that buffer in prompt files
_NO_ROOM = 1  # of llama_decode
_PARTIAL_STATE = 1  # only the part of a sequence that cannot be rewound


@dataclass(frozen=True)
class ContextConfig:
    engine: EngineConfig
    n_ctx: int  # tokens a slot
    slots: int
    threads: int
    max_rows: int
    max_outputs: int
    kernels: Kernels
    weights: "PackedWeights | None"  # the store that our kernels pack into; None if they read the file's own rows
    adapters: Sequence[tuple[api.llama_adapter_lora_p, float]] = ()  # with their scales


class RecurrentRows(NamedTuple):
    """One sequence's rows in a pass, for our recurrent kernels."""

    slot: int
    rows: int  # without padding
    drafted: int
    pending: int  # drafted rows of earlier passes that were accepted, and are not yet in the state
    fresh: bool  # whether the sequence starts here


class TreeRows(NamedTuple):
    slot: int
    first_row: int  # in the batch
    parents: Sequence[int]  # of its other rows


class NoContext(EchodraftError):
    """llama.cpp could not make one, most often for lack of memory."""


class Context:
    def __init__(
        self,
        model: LlamaModel,
        config: ContextConfig,
        *,
        snapshots: int = 0,
        target: "Context | None" = None,
        mtp: bool = False,
    ) -> None:
        """`snapshots` is how many past recurrent states llama.cpp keeps. A head's context names its `target`."""
        self.model, self.config = model, config
        kernels, params = config.kernels, api.llama_context_default_params()
        params.n_ctx = max(config.n_ctx * config.slots, CELL_STEP)
        params.n_batch = params.n_ubatch = max(config.max_rows, config.slots)
        params.n_outputs_max = max(config.max_outputs, config.slots)
        params.n_seq_max, params.n_rs_seq = config.slots, snapshots
        params.n_threads = params.n_threads_batch = config.threads
        params.flash_attn_type = -1 if kernels.flash is None else int(kernels.flash)
        params.type_k, params.type_v = (KV_TYPES[name] for name in kernels.kv_types)
        # A sliding window is otherwise kept in a ring, where rejected drafts decide which cells later tokens get.
        params.kv_unified, params.swa_full, params.no_perf = kernels.shared_kv, kernels.padded, True
        params.ctx_other = target.handle if target else None
        params.ctx_type = api.LLAMA_CONTEXT_TYPE_MTP if mtp else api.LLAMA_CONTEXT_TYPE_DEFAULT
        params.offload_kqv, params.op_offload = config.engine.kv_offload, config.engine.op_offload
        for name, value in Rope.of(config.engine):
            if value is not None:
                setattr(params, name, _ROPE_SCALINGS.get(value, value))
        self._adjust(params)
        own, packs = kernels.instruction_set, config.weights is not None
        ours = enabled_for_thread(own, keeps_packed=packs, weights=config.weights) if own else nullcontext()
        with ours as self.hook, logged_errors(model.log) as errors:
            handle = api.llama_init_from_model(model.handle, params)
        if not handle:
            advice = "a smaller -c" if set(kernels.kv_types) == {KV_TYPE} else "a smaller -c, or another -ctk and -ctv"
            if kernels.flash is False:
                advice += ", or -fa auto"
            raise NoContext(
                f"Cannot set up a context of {config.n_ctx * config.slots:,} tokens for {model.path} "
                f"({first_cause(errors)}). Try {advice}."
            )
        self.handle: api.llama_context_p = handle
        self.threads = config.threads
        self._adapter_scales: tuple[float, ...] = ()
        self.exposed_layers: set[int] = set()
        self.exposes_output_states = False
        if not target:
            self.set_adapter_scales(None)
        self.memory = api.llama_get_memory(self.handle)
        self.max_rows: int = min(config.max_rows, api.llama_n_batch(self.handle))
        self.max_outputs = min(config.max_outputs, self.max_rows)
        self.lengths = [0] * config.slots
        self._batch = api.llama_batch_init(self.max_rows, 0, 1)
        self.attention_memory, self.recurrent_memory = self._memory_parts()
        self._masked = quirks.MASKED_TOKENS.get(model.header.architecture)
        self._needs_every_row = model.header.architecture in quirks.NEEDS_EVERY_ROW
        self._wanted: list[bool] = []  # for each row of the last batch, if llama.cpp was asked for more

    @property
    def uses_long_rope(self) -> bool:
        return cells_for(self.config.n_ctx) > self.model.short_rope_limit

    def decode(self, entries: Sequence[BatchEntry], padded: int = 0, recurrent: Sequence[RecurrentRows] = ()) -> None:
        """Run one batch. A sequence with fewer than `padded` tokens repeats its last, which the caller must remove.

        `recurrent` describes each entry, if our kernels hold the recurrent state.
        """
        trees = self._fill_batch(entries, padded)
        self.model.watch.check()
        with self._describing(recurrent, trees=trees) if recurrent or trees else nullcontext():
            status = api.llama_decode(self.handle, self._batch)
            split_trees = bool(trees and self.hook and self.hook.split_trees)
        if status == _NO_ROOM:
            raise NoRoom
        for entry in entries:
            self.lengths[entry.slot] += max(len(entry.tokens), padded)
        if status != 0:
            for entry in entries:
                self.keep(entry.slot, 0)
            if split_trees:  # which llama.cpp does only for lack of cells
                raise NoRoom
            raise PassFailed(f"llama.cpp failed a pass (status {status}); it may be out of memory.")
        self.model.watch.check()

    def expose_hidden_states(self, layers: Collection[int]) -> None:
        self.exposes_output_states = OUTPUT_STATES in layers
        layers = set(layers) - {OUTPUT_STATES}
        for layer in self.exposed_layers ^ layers:
            if layer < self.model.layers:
                api.llama_set_embeddings_layer_inp(self.handle, layer, layer in layers)
            else:
                api.llama_set_embeddings_nextn(self.handle, layer in layers, False)
        self.exposed_layers = layers

    def hidden_states(self, rows: int) -> HiddenStates:
        """Return copies of the last batch's, for the layers that are exposed."""
        states = {}
        for layer in self.exposed_layers:
            if layer < self.model.layers:
                view = matrix_at(api.llama_get_embeddings_layer_inp(self.handle, layer), rows, self.model.width)
            else:
                view = matrix_at(api.llama_get_embeddings_nextn(self.handle), rows, self.model.output_width)
            states[layer] = view.copy()
        return states

    def output_states(self, rows: int) -> NDArray[np.float32] | None:
        """Return the last batch's, after `logits`. Without our kernels, and in a few architectures, there are none."""
        states = np.empty((len(self._wanted) or rows, self.model.width), np.float32)
        if not (rows and self.hook and self.hook.take_output_states(states)):
            return None
        return states[self._wanted] if self._wanted else states

    def set_adapter_scales(self, scales: tuple[float, ...] | None) -> None:
        """None stands for the scales that the adapters were loaded with."""
        adapters = self.config.adapters
        if scales is None:
            scales = tuple(scale for _, scale in adapters)
        if scales != self._adapter_scales:
            handles = (api.llama_adapter_lora_p_ctypes * len(adapters))(*(handle for handle, _ in adapters))
            api.llama_set_adapters_lora(self.handle, handles, len(adapters), (ctypes.c_float * len(scales))(*scales))
            self._adapter_scales = scales

    def set_threads(self, threads: int) -> None:
        if threads != self.threads:
            api.llama_set_n_threads(self.handle, threads, threads)
            self.threads = threads

    def logits(self, rows: int) -> NDArray[np.float32]:
        """Return the last batch's, in its order. They are valid until the next."""
        rows = len(self._wanted) or rows
        if not rows:  # asking would wait for a GPU to end the pass
            return np.empty((0, self.model.vocabulary_size), np.float32)
        logits = matrix_at(api.llama_get_logits(self.handle), rows, self.model.vocabulary_size)
        if self._wanted:
            logits = logits[self._wanted]
        if self._masked:
            logits[:, self._masked] = np.finfo(np.float32).min
        return logits

    def cache_edge(self, slot: int, length: int) -> int:
        """Attention reads whole steps of cells. A restored window starts at the first cell, so its steps differ."""
        edge = min(cells_for(length), self.config.n_ctx)
        if not self.model.window:
            return edge
        if not self.attention_memory:
            return length
        oldest: int = max(api.llama_memory_seq_pos_min(self.attention_memory, slot), 0)
        return min(edge, oldest + cells_for(length - oldest))

    def keep(self, slot: int, length: int) -> int:
        """Remove all but a slot's first tokens or, where llama.cpp cannot, all of them. Returns how many are left."""
        was_cut = length > 0 and api.llama_memory_seq_rm(self.memory, slot, length, -1)
        if not was_cut or not self._has_window(slot, length):
            api.llama_memory_seq_rm(self.memory, slot, -1, -1)
            length = 0
        self.lengths[slot] = length
        return length

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int:
        return int(api.llama_state_seq_get_size_ext(self.handle, slot, _state_flags(checkpoint)))

    def save(self, slot: int, *, checkpoint: bool = False) -> dict[str, Any]:
        data = np.empty(self.state_bytes(slot, checkpoint=checkpoint), np.uint8)

        def copy() -> None:
            flags = _state_flags(checkpoint)
            if not api.llama_state_seq_get_data_ext(self.handle, _pointer(data), len(data), slot, flags):
                raise PassFailed("llama.cpp could not copy a sequence's state.")

        if self.hook:
            return {"data": data, _WRITE_ORDER: self.hook.save_sequence(slot, copy)}
        copy()
        return {"data": data, _WRITE_ORDER: b""}

    def restore(self, slot: int, buffers: Mapping[str, Any], length: int, *, checkpoint: bool = False) -> int:
        data = buffers.get("data", b"")
        bytes_used = 0

        def copy() -> None:
            nonlocal bytes_used
            flags = _state_flags(checkpoint)
            bytes_used = api.llama_state_seq_set_data_ext(self.handle, _pointer(data), len(data), slot, flags)

        if not checkpoint:
            self.keep(slot, 0)
        elif self.config.kernels.padded and not self.model.recurrent and self._has_window(slot, length):
            return self.keep(slot, length)  # restoring would move the window to other cells, and change the rounding
        if self.hook:
            ordered = self.hook.restore_sequence(slot, buffers.get(_WRITE_ORDER, b""), copy)
        else:
            ordered = True
            copy()
        return self.keep(slot, length if bytes_used and ordered else 0)

    def close(self) -> None:
        api.llama_batch_free(self._batch)
        api.llama_free(self.handle)

    def _adjust(self, params: api.llama_context_params) -> None:
        """Let another kind of context change the parameters that it is made with."""

    def _fill_batch(self, entries: Sequence[BatchEntry], padded: int) -> list[TreeRows]:
        """llama.cpp is given every sequence as a chain. Returns those that our kernels must run as trees."""
        batch, row, trees = self._batch, 0, []
        # Each look at a field of a ctypes structure makes a new object, so they are taken once.
        tokens, positions, wants_logits = batch.token, batch.pos, batch.logits
        sequence_counts, sequences = batch.n_seq_id, batch.seq_id
        for entry in entries:
            count, start = len(entry.tokens), self.lengths[entry.slot]
            if entry.parents and not entry.is_chain:
                trees.append(TreeRows(entry.slot, row, entry.parents[1:]))
            for offset in range(max(count, padded)):
                tokens[row] = entry.tokens[min(offset, count - 1)]
                positions[row] = start + offset
                sequence_counts[row] = 1
                sequences[row][0] = entry.slot
                wants_logits[row] = count - entry.outputs <= offset < count
                row += 1
        batch.n_tokens = row
        if self._needs_every_row:
            self._wanted = [bool(flag) for flag in wants_logits[:row]]
            ctypes.memset(wants_logits, True, row)
        return trees

    @contextmanager
    def _describing(
        self,
        recurrent: Sequence[RecurrentRows] = (),
        output_slots: Sequence[int] = (),
        *,
        fills_cache_only: bool = False,
        unwanted_outputs: int = 0,
        trees: Sequence[TreeRows] = (),
    ) -> Iterator[None]:
        """Tell our kernels what ggml's graph does not say, for the one pass inside the block. See pass.h."""
        if not self.hook:
            yield
            return
        self.hook.describe_pass(
            recurrent, output_slots, fills_cache_only, unwanted_outputs, trees, self._batch.n_tokens
        )
        try:
            yield
        finally:
            self.hook.describe_pass()

    def _has_window(self, slot: int, length: int) -> bool:
        """With a sliding window, removal succeeds even when the cells that the next token needs are gone."""
        if not self.model.window or not self.attention_memory:
            return True
        oldest: int = api.llama_memory_seq_pos_min(self.attention_memory, slot)
        return 0 <= oldest <= max(0, length - self.model.window + 1)

    def _memory_parts(self) -> tuple[api.llama_memory_t | None, api.llama_memory_t | None]:
        """Return the KV cache and the recurrent memory. Each is None if there is none, or it cannot be found."""
        if not self.memory or not self.model.hybrid:
            return (None, self.memory) if self.model.recurrent else (self.memory, None)
        with suppress(ImportError):  # a build without our kernels
            from echodraft import _kernels

            attention, recurrent = _kernels.parts_of_hybrid_memory(api.LIBRARY._handle, self.memory)
            if attention and recurrent:
                return api.llama_memory_t(attention), api.llama_memory_t(recurrent)
        logger.debug(f"The parts of {self.model.path.name}'s memory are hidden here, so llama.cpp takes drafts back.")
        return None, None


def matrix_at(pointer: "ctypes._Pointer[ctypes.c_float]", rows: int, width: int) -> NDArray[np.float32]:
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    if not address:
        raise PassFailed("llama.cpp did not give the results of a pass.")
    return np.ndarray((rows, width), np.float32, memoryview((ctypes.c_float * (rows * width)).from_address(address)))


def _state_flags(checkpoint: bool) -> int:
    return _PARTIAL_STATE if checkpoint else 0


def _pointer(buffer: Any) -> "ctypes._Pointer[ctypes.c_uint8]":
    return np.frombuffer(buffer, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def cells_for(tokens: int) -> int:
    return -(-tokens // CELL_STEP) * CELL_STEP
