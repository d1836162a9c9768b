"""The llama.cpp back end."""

import ctypes
import os
import platform
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from echodraft.backends.context import context_length
from echodraft.backends.kernels import asking, fits_packed
from echodraft.backends.machine import processor_name
from echodraft.decoding.backend import Feed, Logits, NoRoom, PassFailed, State
from echodraft.defaults import KV_TYPE, STOCK_TILE
from echodraft.errors import EchodraftError
from echodraft.models.llama_library import api, device_count, first_cause, load_model, logged_errors

# The types that llama.cpp offers for the KV cache, and ggml's numbers for them.
KV_TYPES = {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2, "q4_1": 3, "iq4_nl": 20, "q5_0": 6, "q5_1": 7}
# How far llama.cpp can roll back the models for which it keeps past states. Each costs one more state for each slot.
_ROLLBACK_TOKENS = 7
_NO_LOGITS = np.empty((0, 0), np.float32)
_PARTIAL_STATE = 1  # only the part of a sequence that cannot be rewound


@dataclass(frozen=True)
class Kernels:
    """The settings that decide which kernels run."""

    flash: bool | None = None  # None leaves it to llama.cpp
    kv_types: tuple[str, str] = (KV_TYPE, KV_TYPE)  # of keys and of values
    repack: bool = True
    shared_kv: bool = True  # one pool for all slots, so that drafts of unequal length still make one batch
    instruction_set: str | None = None  # of our own kernels; None for llama.cpp's
    insists: bool = False  # that ours take even the weights for which llama.cpp's are much faster

    def __str__(self) -> str:
        cache = f"{' and '.join(dict.fromkeys(self.kv_types))} KV cache"
        if self.instruction_set:
            return f"echodraft's for {self.instruction_set}, {cache}"
        flash = {None: "auto", True: "on", False: "off"}[self.flash]
        return f"stock, flash attention {flash}, {cache}, {'repacked' if self.repack else 'plain'} weights"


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
    ) -> None:
        # A processor gains nothing from larger passes, and Ctrl-C and cancellation wait for the one that is running.
        max_rows = max_rows or (512 if gpu_layers and api.llama_supports_gpu_offload() else 256)
        own = kernels.instruction_set
        model = load_model(path, gpu_layers=gpu_layers, repack=kernels.repack and not own)
        try:
            n_ctx = context_length(n_ctx, api.llama_model_n_ctx_train(model), slots, lambda: _has_position_table(path))
            packs = bool(own) and fits_packed(api.llama_model_size(model))
            with asking(own, packs=packs, insists=kernels.insists) if own else nullcontext() as request:
                self._context = _new_context(model, path, n_ctx, threads, slots, kernels, max_rows)
        except BaseException:
            api.llama_model_free(model)
            raise
        self.slots = slots
        self.n_ctx = n_ctx
        self.max_rows: int = min(max_rows, api.llama_n_batch(self._context))
        self._recurrent: bool = api.llama_model_is_recurrent(model) or api.llama_model_is_hybrid(model)
        rollback: int = api.llama_n_rs_seq(self._context)
        self.rewinds = not self._recurrent or rollback > 0
        self.max_draft = rollback or self.max_rows
        self.tile = 1 if packs else STOCK_TILE
        self.identity = describe(path, threads, gpu_layers, kernels, packs)
        self.state_identity: str | None = repr((_stamp(path), api.__version__, gpu_layers, kernels, packs, rollback))
        self.former_identity: str | None = self.state_identity
        self._memory = api.llama_get_memory(self._context)
        self._window: int = api.llama_model_n_swa(model)
        self.remembers: int = 0 if self._recurrent else self._window or n_ctx
        self.vocabulary_size: int = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._lengths = [0] * slots
        self._snapshots: dict[int, State] = {}
        self._request = request
        self._batch = api.llama_batch_init(self.max_rows, 0, 1)
        self._free = weakref.finalize(self, _free, model, self._context, self._batch)
        self._free.atexit = False  # another thread may still be inside a pass
        self.uncovered: Sequence[str] = ()
        if request:
            self.forward([Feed(0, [0], 1)])  # packs the weights, and shows them the model's graph
            self.truncate(0, 0)
            self.uncovered = sorted(request.uncovered) + ["other devices"] * (device_count() > 1)
        self.exact = bool(request) and not self.uncovered

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        self._fill_batch(feeds)
        if not self.rewinds:
            for feed in feeds:
                if feed.outputs > 1:
                    self._snapshots[feed.slot] = self.save(feed.slot, checkpoint=True)
        for feed in feeds:  # before the pass, so that after an interrupt `truncate` still clears what it wrote
            self._lengths[feed.slot] += len(feed.tokens)
        status = api.llama_decode(self._context, self._batch)
        if status == 1:
            raise NoRoom
        if status != 0:
            raise PassFailed(f"llama.cpp failed a pass (status {status}); it may be out of memory.")
        address = ctypes.cast(api.llama_get_logits(self._context), ctypes.c_void_p).value or 0
        logits = []
        for feed in feeds:  # the rows lie in the order of the batch
            rows = (ctypes.c_float * (feed.outputs * self.vocabulary_size)).from_address(address)
            logits.append(
                np.ndarray((feed.outputs, self.vocabulary_size), np.float32, memoryview(rows))
                if feed.outputs
                else _NO_LOGITS
            )
            address += ctypes.sizeof(rows)
        return logits

    def truncate(self, slot: int, length: int) -> int:
        if length >= self._lengths[slot]:
            return self._lengths[slot]
        if self.rewinds:
            return self._keep(slot, length)
        snapshot = self._snapshots.get(slot)
        return self.restore(slot, snapshot) if snapshot and 0 < snapshot.length <= length else self._keep(slot, 0)

    def state_bytes(self, slot: int, *, checkpoint: bool = False) -> int:
        return int(api.llama_state_seq_get_size_ext(self._context, slot, _PARTIAL_STATE * checkpoint))

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        data = np.empty(self.state_bytes(slot, checkpoint=checkpoint), np.uint8)

        def copy() -> None:
            flags = _PARTIAL_STATE * checkpoint
            if not api.llama_state_seq_get_data_ext(self._context, _pointer(data), len(data), slot, flags):
                raise PassFailed("llama.cpp could not copy a sequence's state.")

        ages = b""
        if self._request:
            ages = self._request.save_ages(copy)
        else:
            copy()
        return State(self._lengths[slot], len(data) + len(ages), {"data": data, "ages": ages}, checkpoint)

    def restore(self, slot: int, state: State) -> int:
        data, ages = state.data["data"], state.data["ages"]
        read = 0

        def copy() -> None:
            nonlocal read
            flags = _PARTIAL_STATE * state.checkpoint
            read = api.llama_state_seq_set_data_ext(self._context, _pointer(data), len(data), slot, flags)

        if not state.checkpoint:
            self._keep(slot, 0)
        elif self._snapshots.get(slot) is not state:
            self._snapshots.pop(slot, None)
        if self._request:
            ordered = self._request.restore_ages(ages, copy)
        else:
            ordered = True
            copy()
        return self._keep(slot, state.length if read and ordered else 0)

    def close(self) -> None:
        self._free()

    def _fill_batch(self, feeds: Sequence[Feed]) -> None:
        rows = sum(len(feed.tokens) for feed in feeds)
        if not 0 < rows <= self.max_rows:  # llama.cpp would abort the process
            raise EchodraftError(f"A pass takes 1 to {self.max_rows} tokens, not {rows}.")
        batch, row = self._batch, 0
        tokens, positions, counts, sequences, wanted = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        for feed in feeds:
            first_output = len(feed.tokens) - feed.outputs
            for offset, token in enumerate(feed.tokens):
                tokens[row] = token
                positions[row] = self._lengths[feed.slot] + offset
                counts[row] = 1
                sequences[row][0] = feed.slot
                wanted[row] = offset >= first_output
                row += 1
        batch.n_tokens = rows

    def _keep(self, slot: int, length: int) -> int:
        if not (length and api.llama_memory_seq_rm(self._memory, slot, length, -1) and self._has_window(slot, length)):
            api.llama_memory_seq_rm(self._memory, slot, -1, -1)
            self._snapshots.pop(slot, None)
            length = 0
        self._lengths[slot] = length
        return length

    def _has_window(self, slot: int, length: int) -> bool:
        """With a sliding window, removal succeeds even when the cells that the next token needs are gone."""
        if not self._window or self._recurrent:
            return True
        return bool(0 <= api.llama_memory_seq_pos_min(self._memory, slot) <= max(0, length - self._window + 1))


def describe(path: Path, *settings: object) -> str:
    """Name everything that could change a pass's speed or its rounding."""
    installed = Path(api.__file__).stat().st_mtime_ns  # one version can be compiled in many ways
    build = (api.__version__, installed, api.llama_print_system_info(), api.llama_supports_gpu_offload())
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "CUDA_VISIBLE")))
    return repr((_stamp(path), build, switches, platform.node(), processor_name(), settings))


def _stamp(path: Path) -> tuple[str, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns


def _has_position_table(path: Path) -> bool:
    """GPT-2 and its kin look positions up in a table, and llama.cpp aborts the process at its end."""
    import gguf

    return any(tensor.name == "position_embd.weight" for tensor in gguf.GGUFReader(path).tensors)


def _pointer(buffer: Any) -> Any:
    return np.frombuffer(buffer, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _new_context(model: Any, path: Path, n_ctx: int, threads: int, slots: int, kernels: Kernels, max_rows: int) -> Any:
    if api.llama_model_has_encoder(model) or api.llama_model_is_diffusion(model):
        raise EchodraftError(f"{path} is not a causal language model.")
    params = api.llama_context_default_params()
    params.n_ctx = n_ctx * slots
    params.n_batch = params.n_ubatch = max(max_rows, slots)
    params.n_seq_max = slots
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = -1 if kernels.flash is None else int(kernels.flash)
    params.type_k, params.type_v = (KV_TYPES[name] for name in kernels.kv_types)
    # Keeping past states changes the graph, and stock kernels must round as they did in earlier releases.
    rolls_back = kernels.instruction_set and params.n_batch > _ROLLBACK_TOKENS * slots + slots
    params.n_rs_seq = _ROLLBACK_TOKENS if rolls_back else 0
    params.kv_unified = kernels.shared_kv
    params.swa_full = False
    params.no_perf = True
    with logged_errors() as errors:
        context = api.llama_init_from_model(model, params)
    if not context:
        advice = "a smaller -c" if set(kernels.kv_types) == {KV_TYPE} else "a smaller -c, or another -ctk and -ctv"
        raise EchodraftError(
            f"Cannot set up a context of {n_ctx * slots:,} tokens for {path} ({first_cause(errors)}). Try {advice}."
        )
    if not api.llama_get_memory(context) or api.llama_pooling_type(context) > api.LLAMA_POOLING_TYPE_NONE:
        api.llama_free(context)
        raise EchodraftError(f"{path} is not a causal language model: it makes embeddings or ranks texts.")
    return context


def _free(model: Any, context: Any, batch: Any) -> None:
    api.llama_batch_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
