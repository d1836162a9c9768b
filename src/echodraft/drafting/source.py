"""A draft source: anything that votes on the next tokens beside prompt lookup. sources.py lists those that exist."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft import _core
from echodraft.backends.base import Backend, BatchEntry, HiddenStates, Logits
from echodraft.config.engine import EngineConfig
from echodraft.drafting.lookup import Lookup, LookupRequest
from echodraft.models.tokenizer import Tokenizer

HeadChoice = Path | bool  # a head's file, or whether to use the head that comes with the model


class Target(NamedTuple):
    """The model that a source is opened to draft for."""

    config: EngineConfig
    backend: Backend
    tokenizer: Tokenizer
    head: HeadChoice = False
    draft_model: str | Path | None = None


@dataclass(frozen=True)
class DraftInputs:
    """What one request's guesses may draw on, beside its prompt."""

    lookup: Lookup
    prediction: Sequence[int] | None = None
    references: Sequence[Sequence[int]] = ()
    uses_networks: bool = True  # whether a draft model or head may run, if one is loaded
    owner: Hashable = None  # what a source keeps of one request may serve only another of the same owner


class DraftRequest(NamedTuple):
    """One sequence's wish for a draft."""

    slot: int
    length: int  # of the sequence
    limit: int
    forced: Sequence[int] = ()  # tokens that a grammar leaves no choice about


class DraftLogits(NamedTuple):
    logits: Logits
    tokens: NDArray[np.int32] | None = None  # those that were scored; None for the whole vocabulary


class Guess:
    """One sequence's draft while it is being made. It starts as lookup's, and each vote revises it."""

    def __init__(self, request: DraftRequest, mixer: LookupRequest, curve: _core.CostCurve) -> None:
        self.request, self.curve, self._mixer = request, curve, mixer
        self.draft = mixer.propose(curve, request.limit, request.forced)

    def vote(self, place: int, scores: DraftLogits) -> None:
        """Score a place in the draft, or the one just after it. The mixer learns how far to trust such votes."""
        self._mixer.add_draft_logits(place, scores.logits, scores.tokens)
        self.draft = self._mixer.propose(self.curve, self.request.limit, self.request.forced)


class DraftSource(ABC):
    """A sequence is known by its slot. A source overrides `vote`, and whichever of the rest it needs."""

    name: str
    is_head = False
    hidden_layers: Sequence[int] = ()  # of the target, whose states `observe` is given

    @abstractmethod
    def vote(self, guesses: Sequence[Guess], pass_seconds: float) -> None:
        """Vote on the guesses of the next pass, which would take `pass_seconds` with no drafts."""

    # Following each request's text.

    def start(self, slot: int, tokens: list[int], inputs: DraftInputs) -> None:
        """The target has prefilled these tokens. They are lent only for the call."""

    def extend(self, slot: int, tokens: list[int]) -> None:
        """The sampler has chosen these tokens. The target has not yet been given the last."""

    # Following the target's passes and its KV cache.

    def observe(self, entry: BatchEntry, start: int, hidden: HiddenStates) -> None:
        """The target has run these rows, after `start` tokens."""

    def truncate(self, slot: int, length: int) -> None:
        """The target now holds only this many tokens."""

    def state_bytes(self, slot: int, *, checkpoint: bool) -> int:
        return 0

    def save(self, slot: int, *, checkpoint: bool) -> dict[str, Any]:
        """Return buffers to keep with the target's state, under names that no other source uses."""
        return {}

    def restore(self, slot: int, buffers: Mapping[str, Any], length: int, *, checkpoint: bool) -> None:
        """The target has restored `length` tokens. The state may have been saved without this source."""

    def close(self) -> None:
        """Called before the target is closed."""
