"""Heads that guess one token a step, each from the token before it and a hidden state."""

from echodraft.backends.llama.attached_context import AttachedContext, Row, Vector
from echodraft.backends.llama.model import LlamaModel
from echodraft.drafting.heads.base import Head, Steps
from echodraft.drafting.source import DraftLogits


class Mtp(Head):
    """Multi-token prediction. The row at position p has the token at p, and the hidden state at p - 1."""

    kind = "MTP"

    def __init__(self, context: AttachedContext, target: LlamaModel) -> None:
        super().__init__(context, target)
        self._last_hidden: dict[int, Vector] = {}  # the head's own, which stands in for the model's along a draft

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        return [Row(slot, start + at, token, hidden[at]) for at, token in enumerate(tokens)]

    def _step(self, steps: Steps) -> dict[int, DraftLogits]:
        rows: list[Row] = []
        for slot, (place, token) in steps.items():
            backlog = self._backlogs[slot]
            if place > 0:
                rows.append(Row(slot, self._position(backlog.end, place), token, self._last_hidden[slot], output=True))
                continue
            if len(backlog.tokens) >= self.context.max_outputs // len(steps):
                self._prefill(slot)
            self._drop_drafts(slot)
            rows += self._first_rows(slot, token)
        slots = [row.slot for row in rows]  # of a slot's rows, the last counts
        scores = self._score_rows(rows, unwanted=slots.count(slots[0]) - 1)
        self._last_hidden.update(zip(slots, self.context.own_hidden_states(len(rows)), strict=True))
        return dict(zip(slots, scores, strict=True))

    def _first_rows(self, slot: int, token: int) -> list[Row]:
        """The first step also runs the few tokens that the last pass accepted.

        They all get outputs, since some of llama.cpp's heads would otherwise give the results of the wrong rows.
        """
        backlog = self._backlogs[slot]
        start, tokens, hidden = backlog.take(len(backlog.tokens))
        return [row._replace(output=True) for row in self._rows(slot, start, [*tokens, token], hidden)]

    def _position(self, length: int, place: int) -> int:
        return length + place - self.shift


class Eagle3(Mtp):
    """As MTP, but it fuses the inputs of three of the model's layers, and its rows lie one position earlier."""

    kind = "EAGLE-3"
    shift = 1

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        first = 0 if start else 1  # a sequence's first token has no hidden state before it
        features = hidden[first : len(tokens)]
        if not features:
            return []
        free = self.context.next_position(slot)  # the encoder ignores positions, but llama.cpp checks them
        fused = self.context.encode([Row(slot, free + at, None, each, output=True) for at, each in enumerate(features)])
        return super()._rows(slot, start + first - self.shift, tokens[first:], list(fused))


class Assistant(Mtp):
    """Gemma 4's assistant attends to the model's own KV cache, and makes all its guesses from one position."""

    kind = "Gemma 4 assistant"
    own_cache = False

    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        return []

    def _first_rows(self, slot: int, token: int) -> list[Row]:
        backlog = self._backlogs[slot]
        backlog.take(len(backlog.tokens))
        return [Row(slot, backlog.end, token, backlog.before, output=True)]

    def _position(self, length: int, place: int) -> int:
        return length
