"""Measuring a head by replay: drafting through held-out answers, with each pass priced by the measured cost curve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.backends.base import OUTPUT_STATES, BatchEntry, Logits
from echodraft.drafting.draft import NO_DRAFT, Draft
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner
from echodraft.drafting.proposer import Proposer
from echodraft.drafting.rules import KnownNoise
from echodraft.drafting.source import DraftInputs, DraftRequest, DraftSource
from echodraft.tools.learn.answers import Answer

_MORE_THAN_CACHES_HOLD = 128 << 20  # bytes


class Score(NamedTuple):
    tokens: int
    passes: int
    time: float  # in passes with no draft

    @property
    def tokens_a_pass(self) -> float:
        return self.tokens / self.passes


class Replay(NamedTuple):
    planner: Planner
    lookup: Lookup  # each replay starts from a fork of it
    vocabulary_size: int
    tree_limit: int
    temperature: float  # at which the answers were sampled
    weight_bytes: int = 0  # of the model

    def score(self, answers: Sequence[Answer], sources: Sequence[DraftSource]) -> Score:
        proposer, lookup = Proposer(sources, self.planner.costs), self.lookup.fork(dynamic=False)
        # A real pass pushes a head's weights out of the processor's caches, and its next step is two or three times
        # as slow for it. Reading this array in the place of each pass does the same.
        filler = np.ones(min(self.weight_bytes, _MORE_THAN_CACHES_HOLD) if sources else 0, np.uint8)
        scores = [self._score_one(answer, proposer, lookup, sources, filler) for answer in answers]
        return Score(*map(sum, zip(*scores, strict=True)))

    def _score_one(
        self,
        answer: Answer,
        proposer: Proposer,
        lookup: Lookup,
        sources: Sequence[DraftSource],
        filler: NDArray[np.uint8],
    ) -> Score:
        prompt, output = answer.prompt.tolist(), answer.output.tolist()
        noise = KnownNoise(int(answer.noise_key[0]), self.temperature, 0) if self.temperature else None
        proposer.prefilled(0, prompt, DraftInputs(lookup), noise)
        done, count, passes, time = 0, 1, 0, 0.0
        self.planner.costs.last_rows = 1
        while True:
            filler.max(initial=0)
            # The sources are shown a pass of only the accepted rows, since no others were recorded.
            chosen, length = output[done : done + count], len(prompt) + done
            entry = BatchEntry(0, [0] * count, count)
            for source in sources:
                source.observe(
                    entry, length - 1, {OUTPUT_STATES: answer.states[done : done + count].astype(np.float32)}
                )
            accepted = NO_DRAFT._replace(tokens=chosen[:-1])
            proposer.verified(0, chosen, accepted, self._logits(answer, done, count))
            done += count
            if done == len(output):
                break
            plan = self.planner.plan(self.planner.longest, length)
            request = DraftRequest(0, length + count, len(output) - done - 1, tree_limit=self.tree_limit)
            proposal = proposer.propose([request], plan.curve)
            (draft,) = plan.cut(proposal.drafts)
            count = 1 + _accepted_length(draft, output[done:])
            passes += 1
            time += 1 + plan.price(len(draft.tokens)) + proposal.cost
            self.planner.costs.last_rows = 1 + len(draft.tokens)  # a change of shape has its own price
        proposer.release(0, finished=True)
        return Score(len(output) - 1, passes, time)

    def _logits(self, answer: Answer, first: int, count: int) -> Logits:
        logits = np.full((count, self.vocabulary_size), -np.inf, np.float32)
        for row, tokens, values in zip(logits, answer.top_tokens[first:], answer.top_logits[first:], strict=False):
            row[tokens[::-1]] = values[::-1]  # the best last, since missing tokens stand as token 0
        return logits


def _accepted_length(draft: Draft, coming: Sequence[int]) -> int:
    latest = -1
    for length, token in enumerate(coming):
        child = draft.child(latest, token)
        if child is None:
            return length
        latest = child
    return len(coming)
