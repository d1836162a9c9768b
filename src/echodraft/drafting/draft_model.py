"""A small model with the same vocabulary as a draft source."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from echodraft.backends.base import Backend, Batch, BatchEntry, Logits
from echodraft.backends.llama.context import Context
from echodraft.backends.llama.dry_run import Companion
from echodraft.backends.llama.header import read_header
from echodraft.backends.llama.model import LlamaModel
from echodraft.backends.llama.rollback import SNAPSHOTS
from echodraft.backends.opening import open_backend
from echodraft.backends.sizing import FillsLazily
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.config.engine import EngineConfig
from echodraft.drafting.calibration import load_costs, save_costs
from echodraft.drafting.cost import CostModel
from echodraft.drafting.network_source import NetworkSource
from echodraft.drafting.source import DraftLogits, Target
from echodraft.models.tokenizer import Tokenizer
from echodraft.util.errors import EchodraftError


def check_draft_model(model: str | Path, config: EngineConfig, tokenizer: Tokenizer) -> None:
    own = open_tokenizer(model, config.backend, alone=False)
    if own.fingerprint != tokenizer.fingerprint:
        raise EchodraftError(
            f"The draft model {config.draft_model} has another vocabulary than {config.model} ({own.size:,} tokens "
            f"and {tokenizer.size:,}). Choose a smaller model of the same family."
        )


def open_draft_model(target: Target) -> "DraftModel | None":
    if not target.draft_model:
        return None
    size = {"n_ctx": target.backend.n_ctx, "slots": target.backend.slots}
    config = target.config.for_drafter().replace(model=target.draft_model, **size)
    backend = open_backend(config, target.tokenizer.size).backend
    return DraftModel(backend, load_costs(backend, backend.vocabulary_size))


def draft_model_companion(
    model: str | Path | None, target: LlamaModel, config: EngineConfig, resources: ExitStack
) -> Companion | None:
    """Give a dry run the draft model, so that a GPU is left room for it."""
    if not model:
        return None
    dry = LlamaModel(Path(model), read_header(Path(model)), config.for_drafter(), repack=False, dry=True)
    resources.callback(dry.close)

    def make_context(of_target: Context) -> Context:
        unpadded = replace(of_target.config, kernels=replace(of_target.config.kernels, padded=False))
        return Context(dry, unpadded, snapshots=SNAPSHOTS)

    return Companion(dry, make_context)


@dataclass
class _Text:
    tokens: list[int] = field(default_factory=list)
    cached: list[int] = field(default_factory=list)  # what the draft model holds
    agreed: int = 0  # how much of `cached` is known to begin `tokens`


class DraftModel(NetworkSource):
    name = "a draft model"
    in_order = False

    def __init__(self, backend: Backend, costs: CostModel) -> None:
        super().__init__()
        self.backend, self.costs = backend, costs
        self.depth = backend.max_rows
        self._sequences = [_Text() for _ in range(backend.slots)]

    def begin(self, slot: int, tokens: list[int], *, same_owner: bool) -> None:
        self._sequences[slot] = _Text(list(tokens), self._sequences[slot].cached if same_owner else [])

    def extend(self, slot: int, tokens: list[int]) -> None:
        super().extend(slot, tokens)
        self._sequences[slot].tokens += tokens

    def step_seconds(self, sequences: int, context: int) -> float:
        return self.costs.seconds(sequences, context)

    def catch_up_seconds(self, slot: int, place: int) -> float:
        sequence = self._sequences[slot]
        length = len(sequence.tokens)
        return self.costs.seconds(length + place - self._agreed(sequence), length) - self.costs.seconds(1, length)

    def score(self, drafts: Mapping[int, list[int]]) -> Mapping[int, DraftLogits]:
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
        return {entry.slot: DraftLogits(rows[0]) for entry, rows in zip(entries, self._run(entries), strict=True)}

    def promised_bytes(self) -> int:
        return self.backend.promised_bytes() if isinstance(self.backend, FillsLazily) else 0

    def close(self) -> None:
        save_costs(self.costs, self.backend)
        self.backend.close()

    def _agreed(self, sequence: _Text) -> int:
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
        logits = self.backend.forward(Batch(entries)).logits
        self.costs.observe(sum(len(entry.tokens) for entry in entries), context, time.perf_counter() - started)
        for entry in entries:
            self._sequences[entry.slot].cached += entry.tokens
        return logits
