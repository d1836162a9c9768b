"""A context that is attached to another model's, and whose rows may carry that model's hidden states."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import Logits, PassFailed
from echodraft.backends.llama import api
from echodraft.backends.llama.context import Context, matrix_at
from echodraft.backends.llama.model import LlamaModel

Vector = NDArray[np.float32]


class Row(NamedTuple):
    slot: int
    position: int
    token: int | None
    vector: Vector | None
    output: bool = False


class Scores(NamedTuple):
    logits: Logits  # a row for each output; valid until the next pass
    from_short_lists: bool  # if so, a row's first columns are the tokens of its slot's short lists


class AttachedContext(Context):
    def __init__(self, model: LlamaModel, target: Context, *, mtp: bool = False, encoder: bool = False) -> None:
        """`mtp` runs the model's layers for multi-token prediction. A model with an `encoder` takes the vector of a
        token's row as a second embedding, where others take it as a state.
        """
        config = target.config
        if encoder:  # it has an output for each row that it encodes
            config = replace(config, max_outputs=config.max_rows)
        super().__init__(model, config, target=target, mtp=mtp)
        self._target, self._has_encoder = target, encoder
        # With a GPU, our kernels see only some splits of the graph, and cannot tell what the others need.
        self.prunes_graph = self.hook is not None and not (model.on_gpu or target.model.on_gpu)
        if self.hook and target.hook:
            self.hook.tuning = target.hook.tuning
        rows = api.llama_batch_ext_init(self.handle)
        assert rows
        self._rows = rows
        api.llama_set_embeddings_nextn(self.handle, True, True)

    def set_causal(self, causal: bool) -> None:
        api.llama_set_causal_attn(self.handle, causal)

    def expose_every_row(self) -> None:
        """Have `transform` give a vector for each row, though none is an output."""
        api.llama_set_embeddings_nextn(self.handle, True, False)

    def next_position(self, slot: int) -> int:
        assert self.memory
        return api.llama_memory_seq_pos_max(self.memory, slot) + 1

    def remove_from(self, slot: int, position: int) -> None:
        api.llama_memory_seq_rm(self.memory, slot, position, -1)

    def fill_cache(self, rows: Sequence[Row]) -> None:
        """Run rows of which only the keys and values are wanted."""
        with self._describing(fills_cache_only=self.prunes_graph):
            self._process(rows, api.LLAMA_PROCESS_TYPE_DECODE)

    def encode(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        self._process(rows, api.LLAMA_PROCESS_TYPE_ENCODE)
        return self.own_hidden_states(len(rows))

    def transform(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        self._process(rows, api.LLAMA_PROCESS_TYPE_DECODE)
        return self.own_hidden_states(len(rows))

    def score(self, rows: Sequence[Row], *, short_lists: bool, unwanted: int = 0) -> Scores:
        """The logits of the first `unwanted` outputs may be left out."""
        slots = [row.slot for row in rows if row.output]
        with self._describing(output_slots=slots if short_lists else (), unwanted_outputs=unwanted):
            self._process(rows, api.LLAMA_PROCESS_TYPE_DECODE)
            return Scores(self.logits(len(slots)), bool(self.hook and self.hook.used_short_lists))

    def own_hidden_states(self, outputs: int) -> NDArray[np.float32]:
        """Return those of the last pass's outputs."""
        return matrix_at(api.llama_get_embeddings_nextn(self.handle), outputs, self.model.output_width).copy()

    def close(self) -> None:
        api.llama_batch_ext_free(self._rows)
        super().close()

    def _process(self, rows: Sequence[Row], kind: int) -> None:
        batch = self._rows
        attach = api.llama_batch_ext_set_embd_token if self._has_encoder else api.llama_batch_ext_set_embd_state
        api.llama_batch_ext_clear(batch)
        for index, row in enumerate(rows):
            if row.token is not None:
                api.llama_batch_ext_add_token(batch, row.slot, row.token)
                if row.vector is not None:
                    attach(batch, index, _embedding(row.vector))
            elif row.vector is not None:
                api.llama_batch_ext_add_embd(batch, row.slot, _embedding(row.vector))
            # Multimodal RoPE takes four positions. Text has the same one in the first three.
            positions = (ctypes.c_int32 * 4)(row.position, row.position, row.position, 0)
            api.llama_batch_ext_set_pos(batch, index, positions)
            if row.output:
                api.llama_batch_ext_set_output_logits(batch, index, True)
        self.set_threads(self._target.threads)
        self.model.watch.check()
        status = api.llama_process(self.handle, kind, batch)
        if status != 0:
            raise PassFailed(f"llama.cpp failed a pass of the draft head (status {status}).")


def _embedding(vector: Vector) -> api.llama_embd:
    return api.llama_embd(vector.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(vector))
