"""A small model as a draft network beside prompt lookup."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from echodraft.backends.base import Backend, BatchEntry, DraftLogits, Logits
from echodraft.drafting.cost import CostModel


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    cached: list[int] = field(default_factory=list)  # what the draft model has read
    agreed: int = 0  # how much of `held` is known to begin `tokens`


class DraftModel:
    in_order = False

    def __init__(self, backend: Backend, costs: CostModel) -> None:
        self.backend, self.costs, self.depth = backend, costs, backend.max_rows
        self._sequences = [_Sequence() for _ in range(backend.slots)]

    def start(self, slot: int, tokens: list[int], *, same_owner: bool) -> None:
        self._sequences[slot] = _Sequence(list(tokens), self._sequences[slot].cached if same_owner else [])

    def extend(self, slot: int, tokens: list[int]) -> None:
        self._sequences[slot].tokens += tokens

    def step_seconds(self, sequences: int, context: int) -> float:
        return self.costs.seconds(sequences, context)

    def catch_up_seconds(self, slot: int, place: int) -> float:
        sequence = self._sequences[slot]
        length = len(sequence.tokens)
        return self.costs.seconds(length + place - self._agreed(sequence), length) - self.costs.seconds(1, length)

    def step(self, drafts: Mapping[int, list[int]]) -> Mapping[int, DraftLogits]:
        entries = []
        for slot, draft in sorted(drafts.items()):
            sequence = self._sequences[slot]
            kept, text = self._agreed(sequence), sequence.tokens + draft
            while kept < min(len(sequence.cached), len(text)) and sequence.cached[kept] == text[kept]:
                kept += 1
            del sequence.cached[self.backend.truncate(slot, min(kept, len(text) - 1)) :]
            sequence.agreed = min(sequence.agreed, len(sequence.cached))
            # A recurrent model goes back only to where its drafts began, so they get passes of their own.
            if draft and not self.backend.window:
                while len(sequence.cached) < len(sequence.tokens):
                    self._run([self._entry(slot, sequence.tokens, 0)])
            while len(text) - len(sequence.cached) > self.backend.max_rows // len(drafts):
                self._run([self._entry(slot, text[:-1], 0)])
            entries.append(self._entry(slot, text, 1))
        return {entry.slot: DraftLogits(rows[0], None) for entry, rows in zip(entries, self._run(entries), strict=True)}

    def _agreed(self, sequence: _Sequence) -> int:
        most = min(len(sequence.cached), len(sequence.tokens))
        while sequence.agreed < most and sequence.cached[sequence.agreed] == sequence.tokens[sequence.agreed]:
            sequence.agreed += 1
        return sequence.agreed

    def _entry(self, slot: int, text: list[int], outputs: int) -> BatchEntry:
        """Return as much as one pass takes of what the draft model lacks of a text."""
        sequence = self._sequences[slot]
        tokens = text[len(sequence.cached) :][: self.backend.max_rows]
        drafted = len(sequence.cached) + len(tokens) - len(sequence.tokens)
        return BatchEntry(slot, tokens, outputs, min(max(drafted, 0), len(tokens)))

    def _run(self, entries: list[BatchEntry]) -> list[Logits]:
        started, context = time.perf_counter(), len(self._sequences[entries[0].slot].cached)
        logits = self.backend.forward(entries)
        self.costs.observe(sum(len(entry.tokens) for entry in entries), context, time.perf_counter() - started)
        for entry in entries:
            self._sequences[entry.slot].cached += entry.tokens
        return logits
