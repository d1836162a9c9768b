"""One request as the verify loop sees it: tokens in, tokens out."""

import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft.decoding.backend import Logits
from echodraft.decoding.sampling import Logprobs, Sampler, logprobs_of
from echodraft.drafting.drafter import Request
from echodraft.drafting.planner import Bid
from echodraft.drafting.rules import SOURCES, Guess

FinishReason = Literal["stop", "length"]
NO_GUESS = Guess([], [], [], [])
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
    logprobs: Logprobs | None


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_]: ...
    def accept(self, token: int) -> None: ...
    def forced(self) -> list[int]: ...
    def valid_length(self, tokens: Sequence[int]) -> int: ...


@dataclass(eq=False)
class Generation:
    tokens: list[int]  # the prompt, then the output
    max_tokens: int
    sampler: Sampler
    end_tokens: Collection[int]
    start_drafting: Callable[[], Request] | None = None  # called after the first token, so that it delays nothing
    ends_text: Callable[[int], bool] = lambda _: False  # is shown each output token, and may stop there
    constraint: Constraint | None = None
    alternatives: int | None = None  # how many top logprobs to keep; None for no logprobs
    watch_scores: Callable[[int, Logits], None] | None = None
    owner: Hashable = None  # the KV cache is reused only between generations of one owner
    steps: list[Step] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    spent_on_drafts: float = 0.0  # in passes
    prediction_accepted: int = 0
    prediction_rejected: int = 0

    def __post_init__(self) -> None:
        self.stats = Stats(prompt_tokens=len(self.tokens))
        self._created = time.perf_counter()
        self._request: Request | None = None
        self._told = len(self.tokens)  # tokens that the drafter knows of
        self._end_token: list[int] = []

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def bid(self, longest: int) -> Bid | None:
        """Ask for a draft, unless there is no drafter or the one certain token is all that is still wanted."""
        limit = min(self.max_tokens - len(self.steps) - 1, longest)
        if limit < 1 or not self.start_drafting:
            return None
        forced = self.constraint.forced() if self.constraint else ()
        return Bid(self._caught_up(self.start_drafting), limit, forced, self.stats.accepted - self.spent_on_drafts)

    def usable(self, guess: Guess, vocabulary_size: int) -> Guess:
        """Cut a draft before its first token that need not, or must not, reach the model."""
        length = 0
        while length < len(guess.tokens):
            if guess.tokens[length] in self.end_tokens or guess.tokens[length] >= vocabulary_size:
                break
            length += 1
        if length and self.constraint:
            length = self.constraint.valid_length(guess.tokens[:length])
        return guess.first(length)

    def verify(self, guess: Guess, logits: Logits) -> None:
        """Choose a token from each row, for as long as the choices are the drafted tokens."""
        accepted = 0
        for row in logits:
            token = self.sampler.choose(row, self.constraint.allowed() if self.constraint else None)
            if self.watch_scores:
                self.watch_scores(token, self.sampler.last_scores())
            if token in self.end_tokens:
                self.finish_reason, self._end_token = "stop", [token]
                break
            agreed = accepted < len(guess.tokens) and token == guess.tokens[accepted]
            self._keep(token, SOURCES[guess.sources[accepted]] if agreed else "model", row)
            accepted += agreed
            if self.done or not agreed:
                break
        self._count_pass(guess, accepted)

    def finish_drafting(self) -> None:
        """Let later requests draw on this output, and on where it ended."""
        if self.start_drafting and self.steps:
            request = self._caught_up(self.start_drafting)
            request.extend(self._end_token)
            request.finish()
        self.start_drafting = self._request = None

    def _caught_up(self, start: Callable[[], Request]) -> Request:
        self._request = self._request or start()
        self._request.extend(self.tokens[self._told :])
        self._told = len(self.tokens)
        return self._request

    def _keep(self, token: int, source: str, row: Logits) -> None:
        logprobs = None if self.alternatives is None else logprobs_of(row, token, self.alternatives)
        self.tokens.append(token)
        self.steps.append(Step(token, source, logprobs))
        if self.constraint:
            self.constraint.accept(token)
        if self.ends_text(token):
            self.finish_reason = "stop"
        elif len(self.steps) >= self.max_tokens:
            self.finish_reason = "length"

    def _count_pass(self, guess: Guess, accepted: int) -> None:
        stats, elapsed = self.stats, time.perf_counter() - self._created
        if not stats.passes:
            stats.first_token_s = elapsed
        stats.decode_s = elapsed - stats.first_token_s
        stats.passes += 1
        stats.output_tokens = len(self.steps)
        stats.drafted += len(guess.tokens)
        stats.accepted += accepted
        self.prediction_accepted += guess.sources[:accepted].count(_PREDICTION)
        self.prediction_rejected += guess.sources[accepted:].count(_PREDICTION)
