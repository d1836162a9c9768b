"""Heads that guess one token a step, each from the token before it and a hidden state."""

from collections.abc import Mapping, Sequence

from echodraft.backends.base import DraftLogits
from echodraft.backends.llama.context import Context
from echodraft.backends.llama.heads.base import LlamaHead, Row, Vector, embedding
from echodraft.backends.llama.library import api


class Mtp(LlamaHead):
    """Multi-token prediction. The row at position p has the token at p, and the hidden state at p - 1."""

    kind = "MTP"

    def __init__(self, context: Context, target: Context, layers: Sequence[int] = ()) -> None:
        super().__init__(context, target, layers)
        self._last_hidden: dict[int, Vector] = {}  # the head's own, which stands in for the model's along a draft

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        return [Row(slot, start + at, token, hidden[at]) for at, token in enumerate(tokens)]

    def _step(self, steps: Mapping[int, tuple[int, int]]) -> dict[int, DraftLogits]:
        rows: list[Row] = []
        for slot, (place, token) in steps.items():
            track = self._tracks[slot]
            if place:
                rows.append(Row(slot, self._position(track.length, place), token, self._last_hidden[slot], True))
                continue
            if len(track.tokens) >= self.context.max_outputs // len(steps):
                self._read(slot)
            self._drop_drafts(slot)
            rows += self._first_rows(slot, token)
        slots = [row.slot for row in rows]  # of a slot's rows, the last counts
        self._process(rows, unwanted=slots.count(slots[0]) - 1)
        self._last_hidden.update(zip(slots, self._hidden(len(rows)), strict=True))
        return dict(zip(slots, self._draft_logits(slots), strict=True))

    def _first_rows(self, slot: int, token: int) -> list[Row]:
        """The first step also reads the few tokens that the last pass accepted.

        They all get outputs, since some of llama.cpp's heads would otherwise give the results of the wrong rows.
        """
        start, tokens, hidden = (track := self._tracks[slot]).take(len(track.tokens))
        return [row._replace(output=True) for row in self._rows(slot, start, [*tokens, token], hidden)]

    def _position(self, length: int, place: int) -> int:
        return length + place - self.shift


class Eagle3(Mtp):
    """As MTP, but it fuses the inputs of three of the model's layers, and its rows lie one position earlier."""

    kind, shift = "EAGLE-3", 1

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        first = 0 if start else 1  # a sequence's first token has no hidden state before it
        if not (features := hidden[first : len(tokens)]):
            return []
        free = api.llama_memory_seq_pos_max(self.context.memory, slot) + 1  # unused, but llama.cpp checks it
        self._process([Row(slot, free + at, None, each, True) for at, each in enumerate(features)], encodes=True)
        fused = list(self._hidden(len(features)))
        return super()._rows(slot, start + first - self.shift, tokens[first:], fused)

    def _attach(self, index: int, vector: Vector) -> None:
        api.llama_batch_ext_set_embd_token(self._batch, index, embedding(vector))


class Assistant(Mtp):
    """Gemma 4's assistant attends to the model's own KV cache, and makes all its guesses from one position."""

    kind, own_cache = "Gemma 4 assistant", False

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        return []

    def _first_rows(self, slot: int, token: int) -> list[Row]:
        track = self._tracks[slot]
        track.take(len(track.tokens))
        return [Row(slot, track.length, token, track.before, True)]

    def _position(self, length: int, place: int) -> int:
        return length
