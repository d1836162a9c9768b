"""A small model as an adviser to prompt lookup."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from echodraft.decoding.backend import Backend, DraftLogits, Feed, Logits
from echodraft.drafting.cost import CostModel


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)  # what the draft model has read
    agreed: int = 0  # how much of `held` is known to begin `tokens`


class DraftModel:
    in_order = False

    def __init__(self, backend: Backend, costs: CostModel) -> None:
        self.backend, self.costs, self.depth = backend, costs, backend.max_rows
        self._sequences = [_Sequence() for _ in range(backend.slots)]

    def start(self, slot: int, tokens: list[int], *, same_owner: bool) -> None:
        self._sequences[slot] = _Sequence(list(tokens), self._sequences[slot].held if same_owner else [])

    def extend(self, slot: int, tokens: list[int]) -> None:
        self._sequences[slot].tokens += tokens

    def step_seconds(self, sequences: int, context: int) -> float:
        return self.costs.seconds(sequences, context)

    def catch_up_seconds(self, slot: int, place: int) -> float:
        sequence = self._sequences[slot]
        length = len(sequence.tokens)
        return self.costs.seconds(length + place - self._agreed(sequence), length) - self.costs.seconds(1, length)

    def step(self, drafts: Mapping[int, list[int]]) -> Mapping[int, DraftLogits]:
        feeds = []
        for slot, draft in sorted(drafts.items()):
            sequence = self._sequences[slot]
            kept, text = self._agreed(sequence), sequence.tokens + draft
            while kept < min(len(sequence.held), len(text)) and sequence.held[kept] == text[kept]:
                kept += 1
            del sequence.held[self.backend.truncate(slot, min(kept, len(text) - 1)) :]
            sequence.agreed = min(sequence.agreed, len(sequence.held))
            # A recurrent model goes back only to where its drafts began, so they get passes of their own.
            if draft and not self.backend.remembers:
                while len(sequence.held) < len(sequence.tokens):
                    self._run([self._feed(slot, sequence.tokens, 0)])
            while len(text) - len(sequence.held) > self.backend.max_rows // len(drafts):
                self._run([self._feed(slot, text[:-1], 0)])
            feeds.append(self._feed(slot, text, 1))
        return {feed.slot: DraftLogits(rows[0], None) for feed, rows in zip(feeds, self._run(feeds), strict=True)}

    def _agreed(self, sequence: _Sequence) -> int:
        most = min(len(sequence.held), len(sequence.tokens))
        while sequence.agreed < most and sequence.held[sequence.agreed] == sequence.tokens[sequence.agreed]:
            sequence.agreed += 1
        return sequence.agreed

    def _feed(self, slot: int, text: list[int], outputs: int) -> Feed:
        """Return as much as one pass takes of what the draft model lacks of a text."""
        sequence = self._sequences[slot]
        tokens = text[len(sequence.held) :][: self.backend.max_rows]
        drafted = len(sequence.held) + len(tokens) - len(sequence.tokens)
        return Feed(slot, tokens, outputs, min(max(drafted, 0), len(tokens)))

    def _run(self, feeds: list[Feed]) -> list[Logits]:
        started, context = time.perf_counter(), len(self._sequences[feeds[0].slot].held)
        logits = self.backend.forward(feeds)
        self.costs.observe(sum(len(feed.tokens) for feed in feeds), context, time.perf_counter() - started)
        for feed in feeds:
            self._sequences[feed.slot].held += feed.tokens
        return logits
