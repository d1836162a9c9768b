"""What all draft heads share: following the model's sequences, a context of their own, and their saved state."""

import ctypes
import hashlib
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import BatchEntry, DraftLogits, PassFailed
from echodraft.backends.llama.context import Context, matrix_at
from echodraft.backends.llama.heads.short_list import ShortLists
from echodraft.backends.llama.library import api

Vector = NDArray[np.float32]
_BACKLOG = 32  # rows; the head reads this many at once, since reading its weights for fewer would be wasteful
_TIMED_STEPS = 16


class Row(NamedTuple):
    slot: int
    position: int
    token: int | None
    vector: Vector | None
    output: bool = False


@dataclass
class Track:
    """How far the head has followed one of the model's sequences."""

    before: Vector  # the model's hidden state at `start - 1`, or zeros if that is not known
    start: int = 0  # the head has read the tokens before this position
    tokens: list[int] = field(default_factory=list)  # from `start` on
    hidden: list[Vector] = field(default_factory=list)  # for each of those

    @property
    def length(self) -> int:
        return self.start + len(self.tokens)

    def take(self, count: int) -> tuple[int, list[int], list[Vector]]:
        """Hand over the first unread tokens, with the hidden state before them and then that of each."""
        taken = self.start, self.tokens[:count], [self.before, *self.hidden[:count]]
        self.start, self.before = self.start + count, taken[2][-1]
        del self.tokens[:count], self.hidden[:count]
        return taken


class LlamaHead(ABC):
    """The back end tells it of every pass, truncation and saved state. It reads them only when that is worth a pass."""

    kind: str
    depth = 16  # the most tokens that it guesses for one pass
    shift = 0  # its row for a token lies this much before the model's
    own_cache = True

    def __init__(self, context: Context, target: Context, layers: Sequence[int] = ()) -> None:
        """It is given the inputs of the target's `layers` side by side or, if there are none, the last hidden state."""
        self.context, self._target, self._layers = context, target, layers
        self.name = self.kind if context.model is target.model else f"{self.kind} from {context.model.path.name}"
        width = len(layers) * target.model.width or target.model.output_width
        self._zeros = np.zeros(width, np.float32)
        self._tracks = [Track(self._zeros) for _ in target.lengths]
        self._batch = api.llama_batch_ext_init(context.handle)
        self._short_lists = ShortLists(context)
        # With a GPU, our kernels see only some splits of the graph, and cannot tell what the others need.
        self._prunes = not (context.model.on_gpu or target.model.on_gpu)
        self._step_times: deque[float] = deque(maxlen=_TIMED_STEPS)
        tensors = repr((self.name, sorted(context.model.header.tensors.items()))).encode()
        self._prefix = f"head-{hashlib.sha256(tensors).hexdigest()[:12]}-"  # of its buffers in a saved state
        api.llama_set_embeddings_nextn(context.handle, True, True)
        self._extract(True)

    @property
    def step_seconds(self) -> float:
        return sum(self._step_times) / max(len(self._step_times), 1)

    def set_common_tokens(self, ranked: Iterable[int]) -> None:
        if self._prunes:
            self._short_lists.set_common(ranked)

    def note_tokens(self, slot: int, tokens: Iterable[int], *, forget: bool = False) -> None:
        self._short_lists.add(slot, tokens, forget=forget)

    def step(self, steps: Mapping[int, tuple[int, int]]) -> dict[int, DraftLogits]:
        for slot in steps:
            if len(self._tracks[slot].tokens) > _BACKLOG // 4:
                self._read(slot)
        started = time.perf_counter()
        results = self._step(steps)
        self._step_times.append(time.perf_counter() - started)
        return results

    def forget_timings(self) -> None:
        self._step_times.clear()

    def observe(self, batch: Sequence[BatchEntry], padded: int) -> None:
        """Take the hidden states of the batch that the model has just run."""
        sizes, target = [max(len(entry.tokens), padded) for entry in batch], self._target
        parts = [
            api.llama_get_embeddings_layer_inp(target.handle, layer)
            if layer < target.model.layers
            else api.llama_get_embeddings_nextn(target.handle)
            for layer in self._layers or [target.model.layers]
        ]
        hidden = np.hstack([matrix_at(part, sum(sizes), len(self._zeros) // len(parts)) for part in parts])
        for entry, size in zip(batch, sizes, strict=True):
            if not (length := target.lengths[entry.slot]):  # its window was lost, so it starts again
                self.truncate(entry.slot, 0)
            else:
                self.truncate(entry.slot, length - len(entry.tokens))
                track = self._tracks[entry.slot]
                track.tokens += entry.tokens
                track.hidden += list(hidden[: len(entry.tokens)])
                if len(track.tokens) - entry.drafted >= _BACKLOG:
                    self._read(entry.slot, len(track.tokens) - entry.drafted)
            hidden = hidden[size:]

    def truncate(self, slot: int, length: int) -> None:
        track = self._tracks[slot]
        if length < track.start or not length:
            self._tracks[slot] = Track(self._zeros, length)
            self._drop_drafts(slot)
        else:
            del track.tokens[length - track.start :], track.hidden[length - track.start :]

    def state_bytes(self, slot: int, *, checkpoint: bool) -> int:
        return self._zeros.nbytes + (self.context.state_bytes(slot) if self.own_cache and not checkpoint else 0)

    def save(self, slot: int, *, checkpoint: bool) -> dict[str, Any]:
        """A checkpoint needs only the last hidden state, since the head's KV cache can be cut to any length."""
        self._read(slot)
        buffers = self.context.save(slot) if self.own_cache and not checkpoint else {}
        buffers["hidden"] = self._tracks[slot].before.tobytes()
        return {self._prefix + name: buffer for name, buffer in buffers.items()}

    def restore(self, slot: int, saved: Mapping[str, Any], length: int, *, checkpoint: bool) -> None:
        """With a state that was saved without this head, it goes on from the tokens that follow."""
        buffers = {
            name.removeprefix(self._prefix): each for name, each in saved.items() if name.startswith(self._prefix)
        }
        if checkpoint:
            self.truncate(slot, length)
            self._read(slot)
        elif self.own_cache:
            self.context.keep(slot, 0)
            if "data" in buffers:
                self.context.restore(slot, buffers, max(length - self.shift, 0))
        hidden = buffers.get("hidden", b"")
        known = len(hidden) == self._zeros.nbytes
        self._tracks[slot] = Track(np.frombuffer(hidden, np.float32) if known else self._zeros, length)

    def detach(self) -> None:
        """Spare the model the copying of its hidden states."""
        self._extract(False)

    def close(self) -> None:
        api.llama_batch_ext_free(self._batch)

    @abstractmethod
    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        """Return the head's rows for what `Track.take` has handed over."""

    @abstractmethod
    def _step(self, steps: Mapping[int, tuple[int, int]]) -> dict[int, DraftLogits]: ...

    def _extract(self, wanted: bool) -> None:
        target = self._target
        for layer in self._layers or [target.model.layers]:
            if layer < target.model.layers:
                api.llama_set_embeddings_layer_inp(target.handle, layer, wanted)
            else:
                api.llama_set_embeddings_nextn(target.handle, wanted, False)

    def _drop_drafts(self, slot: int) -> None:
        if self.own_cache:
            api.llama_memory_seq_rm(self.context.memory, slot, max(self._tracks[slot].start - self.shift, 0), -1)

    def _read(self, slot: int, count: int | None = None) -> None:
        """Fill the head's KV cache with tokens that the model has read. That needs only its keys and values."""
        self._drop_drafts(slot)
        track = self._tracks[slot]
        count = len(track.tokens) if count is None else count
        for done in range(0, count, self.context.max_rows):
            if rows := self._rows(slot, *track.take(min(self.context.max_rows, count - done))):
                self._process(rows)
        track.before = track.before.copy()  # or it would keep all the hidden states of its pass

    def _process(self, rows: Sequence[Row], *, encodes: bool = False, unwanted: int = 0) -> None:
        """The logits of the first `unwanted` outputs may be left out."""
        batch = self._batch
        api.llama_batch_ext_clear(batch)
        for index, row in enumerate(rows):
            if row.token is None:
                api.llama_batch_ext_add_embd(batch, row.slot, embedding(row.vector))
            else:
                api.llama_batch_ext_add_token(batch, row.slot, row.token)
                if row.vector is not None:
                    self._attach(index, row.vector)
            api.llama_batch_ext_set_pos(batch, index, (ctypes.c_int32 * 4)(*[row.position] * 3, 0))
            if row.output:
                api.llama_batch_ext_set_output_logits(batch, index, True)
        slots = [row.slot for row in rows if row.output]
        if self.context.request and self._prunes:
            listed = slots if self._short_lists.ready and not encodes else []
            self.context.request.describe_pass(
                output_slots=listed, fills_cache_only=not slots, unwanted_outputs=unwanted
            )
        kind = api.LLAMA_PROCESS_TYPE_ENCODE if encodes else api.LLAMA_PROCESS_TYPE_DECODE
        self.context.model.watch.check()
        if status := api.llama_process(self.context.handle, kind, batch):
            raise PassFailed(f"llama.cpp failed a pass of the draft head (status {status}).")

    def _attach(self, index: int, vector: Vector) -> None:
        """Give a token's row its hidden state."""
        api.llama_batch_ext_set_embd_state(self._batch, index, embedding(vector))

    def _draft_logits(self, slots: Sequence[int]) -> list[DraftLogits]:
        """Return the last pass's rows of logits, which belong to these slots."""
        rows = self.context.logits(len(slots))
        return [self._short_lists.label(slot, row) for slot, row in zip(slots, rows, strict=True)]

    def _hidden(self, rows: int) -> NDArray[np.float32]:
        """Return the head's own hidden states, for the rows of its last pass that have outputs."""
        pointer = api.llama_get_embeddings_nextn(self.context.handle)
        return matrix_at(pointer, rows, self.context.model.output_width).copy()


def embedding(vector: Any) -> Any:
    return api.llama_embd(vector.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(vector))
