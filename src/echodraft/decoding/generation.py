"""One request as the decoding loop sees it: tokens in, tokens out."""

import time
from collections.abc import Callable, Collection, Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import HiddenStates, Logits
from echodraft.decoding.samplers.sampler import Logprobs, Sampler, logprobs_of
from echodraft.drafting.draft import SOURCES, Draft
from echodraft.drafting.source import DraftInputs, DraftRequest

FinishReason = Literal["stop", "length"]
_PREDICTION = SOURCES.index("prediction")


@dataclass
class Stats:
    prompt_tokens: int = 0
    output_tokens: int = 0
    passes: int = 0  # those that yielded tokens, so not the early passes of a long prompt
    drafted: int = 0
    accepted: int = 0
    first_token_s: float = 0.0
    decode_s: float = 0.0  # from the first token to the last
    cached_tokens: int = 0  # of the prompt, found in the KV cache

    @property
    def tokens_per_second(self) -> float:
        """Decode speed. The first token comes with the prompt's pass, so it is left out."""
        return (self.output_tokens - 1) / self.decode_s if self.output_tokens > 1 and self.decode_s else 0.0


class Step(NamedTuple):
    token: int
    source: str  # where its accepted draft came from, or "model"
    logprobs: Logprobs | None = None
    scores: Logits | None = None


class Verified(NamedTuple):
    chosen: list[int]
    path: list[int]  # the draft's tokens that plain decoding would have run, to choose the same ones


class Outcome(NamedTuple):
    reason: FinishReason
    stats: Stats
    end: Step | None  # the end token, if that is what stopped it
    prediction_accepted: int
    prediction_rejected: int
    error: Exception | None
    cancelled: bool


class Update(NamedTuple):
    """What the loop hands up. The last has an outcome."""

    steps: list[Step]
    outcome: Outcome | None
    stats: Stats
    prefilled: int  # how many of its tokens the model has


class CachePolicy(Enum):
    """What the prompt cache does for a request, and with what the request leaves."""

    KEEP = auto()
    TRANSIENT = (
        auto()
    )  # a batch's row: only the rows after it can reuse its start, and it is not copied out of its slot
    BYPASS = auto()  # its whole prompt is prefilled, and nothing of it stays
    REBUILD = auto()  # the prefill of an old file's tokens, which are not kept until they are whole


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_] | None: ...
    def accept(self, token: int) -> None: ...
    def forced(self) -> list[int]: ...
    def valid_length(self, tokens: Sequence[int]) -> int: ...


class Stops(Protocol):
    def completed_by(self, token: int, decode_s: float) -> bool:
        """Tell whether the output ends with this token, which came so long after the first."""


@dataclass(eq=False)
class Generation:
    """Once it is submitted, only the scheduler's thread touches it."""

    tokens: list[int]  # the prompt, then the output
    max_tokens: int  # with 0, the prompt is only prefilled
    sampler: Sampler
    end_tokens: Collection[int]
    draft_inputs: DraftInputs | None = None  # None for plain decoding
    stops: Stops | None = None
    constraint: Constraint | None = None
    check: Callable[[list[int]], None] | None = None  # is given an output that the model has ended, and may raise
    top_logprobs: int | None = None  # None for no logprobs
    after_sampling: bool = False  # whether they are of the distribution that is sampled from
    keeps_scores: bool = False
    owner: Hashable = None  # the KV cache is reused only between generations of one owner
    cache: CachePolicy = CachePolicy.KEEP
    checkpoints: Collection[int] | None = None  # where to take them, if that is not left to the prompt cache
    most_prefill_rows: int | None = None  # in one pass
    keeps_history: bool = True  # whether later requests' drafts may draw on its output
    boundaries: Sequence[int] = ()  # where messages meet in the prompt
    adapter_scales: tuple[float, ...] | None = None  # of the LoRA adapters, if not those that they were loaded with
    observer: Callable[[Logits, HiddenStates], None] | None = None  # is shown each pass that gives it a token

    def __post_init__(self) -> None:
        self.stats = Stats(prompt_tokens=len(self.tokens))
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.passes_ahead = 0.0  # how many passes its drafts have put it ahead of plain decoding
        self.prefilled = 0
        self._created = time.perf_counter()
        self._new_steps: list[Step] = []
        self._end: Step | None = None
        self._prediction_accepted = self._prediction_rejected = 0

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def draft_request(self, slot: int, longest: int, tree_limit: int) -> DraftRequest | None:
        """Ask for a draft, unless the one certain token is all that is still wanted."""
        limit = min(self.max_tokens - self.stats.output_tokens - 1, longest)
        if limit <= 0:
            return None
        forced = self.constraint.forced() if self.constraint else ()
        return DraftRequest(slot, len(self.tokens), limit, forced, tree_limit)

    def usable(self, draft: Draft, vocabulary_size: int) -> Draft:
        """Leave out of a draft the tokens that need not, or must not, reach the model."""
        ends = self.end_tokens
        draft = draft.without(
            [at for at, token in enumerate(draft.tokens) if token in ends or token >= vocabulary_size]
        )
        if not self.constraint or not draft.tokens:
            return draft
        if not draft.parents:
            return draft.first(self.constraint.valid_length(draft.tokens))
        valid_length = self.constraint.valid_length
        return draft.without([at for at, path in enumerate(draft.paths()) if valid_length(path) < len(path)])

    def verify(self, draft: Draft, logits: Logits) -> Verified:
        """Choose a token from the first row, and go on to that token's row for as long as the draft has it."""
        if self.max_tokens == 0:
            self.finish_reason = "length"
            self._count_pass(draft, [])
            return Verified([], [])
        chosen, accepted = list[int](), list[int]()
        latest = -1  # of the draft's tokens
        while True:
            row = logits[latest + 1]
            allowed = self.constraint.allowed() if self.constraint else None
            scores = self.sampler.scores(row, allowed) if self.keeps_scores else None
            token, candidates = self.sampler.choose(row, allowed)
            chosen.append(token)
            if token in self.end_tokens:
                self.finish_reason, self._end = "stop", Step(token, "model", None, scores)
                break
            agreed = draft.child(latest, token)
            logprobs = None
            if self.top_logprobs is not None:
                logprobs = logprobs_of(candidates.dense() if self.after_sampling else row, token, self.top_logprobs)
            self._keep(Step(token, "model" if agreed is None else SOURCES[draft.sources[agreed]], logprobs, scores))
            if agreed is None:
                break
            accepted.append(agreed)
            latest = agreed
            if self.done:
                break
        self._count_pass(draft, accepted)
        if self._end and self.check:
            self.check(self.tokens[self.stats.prompt_tokens :])
        return Verified(chosen, accepted[: len(chosen) - 1])

    def take_update(self, *, cancelled: bool = False) -> Update:
        steps, self._new_steps, stats = self._new_steps, [], copy(self.stats)
        counts = (self._prediction_accepted, self._prediction_rejected)
        outcome = Outcome(self.finish_reason or "length", stats, self._end, *counts, self.error, cancelled)
        return Update(steps, outcome if self.done else None, stats, self.prefilled)

    def _keep(self, step: Step) -> None:
        self.tokens.append(step.token)
        self._new_steps.append(step)
        self.stats.output_tokens += 1
        if self.constraint:
            self.constraint.accept(step.token)
        if self.stops and self.stops.completed_by(step.token, self.stats.decode_s):
            self.finish_reason = "stop"
        elif self.stats.output_tokens >= self.max_tokens:
            self.finish_reason = "length"

    def _count_pass(self, draft: Draft, accepted: Sequence[int]) -> None:
        stats, elapsed = self.stats, time.perf_counter() - self._created
        if not stats.passes:
            stats.first_token_s = elapsed
        stats.decode_s = elapsed - stats.first_token_s
        stats.passes += 1
        stats.drafted += len(draft.tokens)
        stats.accepted += len(accepted)
        self.passes_ahead += len(accepted)
        predicted = [draft.sources[index] for index in accepted].count(_PREDICTION)
        self._prediction_accepted += predicted
        self._prediction_rejected += draft.sources.count(_PREDICTION) - predicted
