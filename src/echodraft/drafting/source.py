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
from echodraft.drafting.draft import Draft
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
    learned_head: HeadChoice = False  # a file of `learn`, or whether to use the one that it has installed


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
    tree_limit: int = 0  # the most tokens of a draft that branches


class DraftLogits(NamedTuple):
    logits: Logits
    tokens: NDArray[np.int32] | None = None  # those that were scored; None for the whole vocabulary


class Guess:
    """One sequence's draft while it is being made. It starts as lookup's, and each vote revises it."""

    def __init__(self, request: DraftRequest, mixer: LookupRequest, curve: _core.CostCurve) -> None:
        self.request, self.curve, self._mixer = request, curve, mixer
        self._drafts: dict[int, Draft] = {}  # since the last vote, by their limit for branching

    @property
    def chain(self) -> Draft:
        """The likeliest token at each place."""
        return self._draft(0)

    @property
    def tree(self) -> Draft:
        """The chain, with second choices where the back end can check them."""
        return self._draft(self.request.tree_limit)

    def vote(self, guessed: Sequence[int], scores: DraftLogits) -> None:
        """Score the token after some guessed ones. The mixer learns how far to trust such votes."""
        self._mixer.add_draft_logits(guessed, scores.logits, scores.tokens)
        self._drafts.clear()

    def _draft(self, tree_limit: int) -> Draft:
        if tree_limit not in self._drafts:
            request = self.request
            self._drafts[tree_limit] = self._mixer.propose(self.curve, request.limit, request.forced, tree_limit)
        return self._drafts[tree_limit]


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
