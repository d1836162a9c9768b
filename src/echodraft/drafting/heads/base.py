"""What all draft heads share: following the model's sequences in a context of their own, and their saved state."""

import hashlib
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from echodraft.backends.base import BatchEntry, HiddenStates
from echodraft.backends.llama.attached_context import AttachedContext, Row, Vector
from echodraft.backends.llama.model import LlamaModel
from echodraft.drafting.heads.likely_tokens import LikelyTokens
from echodraft.drafting.heads.short_list import ShortLists
from echodraft.drafting.network_source import NetworkSource
from echodraft.drafting.source import DraftLogits, Guess
from echodraft.drafting.step_times import StepTimes

Steps = Mapping[int, tuple[int, int]]  # for each slot, a place of its draft and the token before that place
_PREFILLED_AT_ONCE = 32  # rows; going through the head's weights for fewer would be wasteful
_MOST_IN_A_STEP = 8  # rows of a slot's backlog


@dataclass
class Backlog:
    """The tokens of one slot that the model has run and the head has not."""

    before: Vector  # the model's hidden state at `start - 1`, or zeros if that is not known
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    hidden: list[Vector] = field(default_factory=list)  # for each token

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def take(self, count: int) -> tuple[int, list[int], list[Vector]]:
        """Hand over the first tokens: their position, themselves, and the hidden states before them and of each."""
        start, tokens, hidden = self.start, self.tokens[:count], [self.before, *self.hidden[:count]]
        self.start += count
        self.before = hidden[-1]
        del self.tokens[:count], self.hidden[:count]
        return start, tokens, hidden


class Head(NetworkSource):
    """It is told of every pass of the model, and runs those tokens itself only when that is worth a pass."""

    kind: str
    is_head = True
    depth = 16
    in_order = True
    shift = 0  # its row for a token lies this much before the model's
    own_cache = True

    def __init__(self, context: AttachedContext, target: LlamaModel) -> None:
        """It takes the inputs of the layers that its file names, side by side, or else the final hidden state."""
        super().__init__()
        self.context = context
        self.name = self.kind if context.model is target else f"{self.kind} from {context.model.path.name}"
        self.hidden_layers = context.model.target_layers or [target.layers]
        self._zeros = np.zeros(len(context.model.target_layers) * target.width or target.output_width, np.float32)
        self._backlogs = [Backlog(self._zeros) for _ in range(context.config.slots)]
        self.short_lists = ShortLists(context)
        self._likely: LikelyTokens | None = None
        self._scripts: dict[int, Counter[str]] = {}
        self._last_tokens: dict[int, int] = {}  # chosen, and not yet run by the model
        self.step_times = StepTimes()
        tensors = repr((self.name, sorted(context.model.header.tensors.items()))).encode()
        self._prefix = f"head-{hashlib.sha256(tensors).hexdigest()[:12]}-"  # of its buffers in a saved state

    def use_short_lists(self, likely: LikelyTokens) -> None:
        self.short_lists.set_common(likely.common())
        if self.short_lists.ready:
            self._likely = likely

    def begin(self, slot: int, tokens: list[int], *, same_owner: bool) -> None:
        if not same_owner:  # one owner's tokens must not make another's answers faster, since speed can be observed
            self.short_lists.clear(slot)
        self._scripts[slot] = Counter()
        self._note(slot, tokens)

    def extend(self, slot: int, tokens: list[int]) -> None:
        super().extend(slot, tokens)
        self._note(slot, tokens)

    def vote(self, guesses: Sequence[Guess], pass_seconds: float) -> None:
        self.step_times.count_pass()
        super().vote(guesses, pass_seconds)

    def step_seconds(self, sequences: int, context: int) -> float:
        return fmean(self.step_times.latest)

    def score(self, drafts: Mapping[int, list[int]]) -> Mapping[int, DraftLogits]:
        steps = {}
        for slot, draft in sorted(drafts.items()):
            steps[slot] = len(draft), draft[-1] if draft else self._last_tokens[slot]
        return self.step(steps)

    def step(self, steps: Steps) -> dict[int, DraftLogits]:
        """Score one place of each slot's draft. Places come in order, from 0."""
        for slot in steps:
            if len(self._backlogs[slot].tokens) > _MOST_IN_A_STEP:
                self._prefill(slot)
        started = time.perf_counter()
        results = self._step(steps)
        self.step_times.add(time.perf_counter() - started)
        return results

    def observe(self, entry: BatchEntry, start: int, hidden: HiddenStates) -> None:
        self.truncate(entry.slot, start)
        backlog = self._backlogs[entry.slot]
        backlog.tokens += entry.tokens
        backlog.hidden += list(np.hstack([hidden[layer] for layer in self.hidden_layers]))
        certain = len(backlog.tokens) - entry.drafted
        if certain >= _PREFILLED_AT_ONCE:
            self._prefill(entry.slot, certain)

    def truncate(self, slot: int, length: int) -> None:
        backlog = self._backlogs[slot]
        if length < backlog.start or not length:
            self._backlogs[slot] = Backlog(self._zeros, length)
            self._drop_drafts(slot)
        else:
            del backlog.tokens[length - backlog.start :], backlog.hidden[length - backlog.start :]

    def state_bytes(self, slot: int, *, checkpoint: bool) -> int:
        return self._zeros.nbytes + (self.context.state_bytes(slot) if self.own_cache and not checkpoint else 0)

    def save(self, slot: int, *, checkpoint: bool) -> dict[str, Any]:
        """A checkpoint needs only the last hidden state, since the head's KV cache can be cut to any length."""
        self._prefill(slot)
        buffers = self.context.save(slot) if self.own_cache and not checkpoint else {}
        buffers["hidden"] = self._backlogs[slot].before.tobytes()
        return {self._prefix + name: buffer for name, buffer in buffers.items()}

    def restore(self, slot: int, buffers: Mapping[str, Any], length: int, *, checkpoint: bool) -> None:
        """With a state that was saved without this head, it goes on from the tokens that follow."""
        own = {name.removeprefix(self._prefix): each for name, each in buffers.items() if name.startswith(self._prefix)}
        if checkpoint:
            self.truncate(slot, length)
            self._prefill(slot)
        elif self.own_cache:
            self.context.keep(slot, 0)
            if "data" in own:
                self.context.restore(slot, own, max(length - self.shift, 0))
        hidden = own.get("hidden", b"")
        before = np.frombuffer(hidden, np.float32) if len(hidden) == self._zeros.nbytes else self._zeros
        self._backlogs[slot] = Backlog(before, length)

    @abstractmethod
    def _rows(self, slot: int, start: int, tokens: list[int], hidden: list[Vector]) -> list[Row]:
        """Return the head's rows for what `Backlog.take` has handed over."""

    @abstractmethod
    def _step(self, steps: Steps) -> dict[int, DraftLogits]: ...

    def _note(self, slot: int, tokens: list[int]) -> None:
        if self._likely:
            self.short_lists.add(slot, [*self._likely.suggested_by(tokens, self._scripts[slot]), *tokens])
        self._last_tokens[slot] = tokens[-1]

    def _drop_drafts(self, slot: int) -> None:
        if self.own_cache:
            self.context.remove_from(slot, max(self._backlogs[slot].start - self.shift, 0))

    def _prefill(self, slot: int, count: int | None = None) -> None:
        """Put the first `count` tokens of a slot's backlog, or all, into the head's KV cache."""
        self._drop_drafts(slot)
        backlog = self._backlogs[slot]
        if count is None:
            count = len(backlog.tokens)
        for done in range(0, count, self.context.max_rows):
            rows = self._rows(slot, *backlog.take(min(self.context.max_rows, count - done)))
            if rows:
                self.context.fill_cache(rows)
        backlog.before = backlog.before.copy()  # or it would keep all the hidden states of its pass

    def _score_rows(self, rows: Sequence[Row], unwanted: int) -> list[DraftLogits]:
        """Run rows that all have outputs. The logits of the first `unwanted` may be left out."""
        scores = self.context.score(rows, short_lists=self.short_lists.ready, unwanted=unwanted)
        if not scores.from_short_lists:
            return [DraftLogits(logits) for logits in scores.logits]
        return [self.short_lists.label(row.slot, logits) for row, logits in zip(rows, scores.logits, strict=True)]
