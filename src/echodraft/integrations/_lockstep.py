"""Drafting for a batch whose rows must all advance by the same number of tokens, as in transformers."""

import math
from collections.abc import Sequence

from echodraft.drafting.draft import Draft
from echodraft.drafting.lookup import Lookup
from echodraft.drafting.planner import Planner


class Lockstep:
    def __init__(self, lookup: Lookup, planner: Planner, prompts: Sequence[list[int]], vocabulary_size: int) -> None:
        self._requests = {row: lookup.start(prompt) for row, prompt in enumerate(prompts)}
        self._lookup = lookup
        self._rows = len(prompts)
        self._planner = planner
        self._vocabulary_size = vocabulary_size

    def draft(self, limit: int, context: int) -> list[list[int]]:
        """Return one draft for each row, all of one length. Rows that have ended get filler."""
        plan = self._planner.plan(limit, context)
        drafts = {row: request.propose(plan.curve, limit) for row, request in self._requests.items()}
        length = len(plan.cut([self._joined(list(drafts.values()))])[0].tokens)
        return [drafts[row].tokens[:length] if row in drafts else [0] * length for row in range(self._rows)]

    def extend(self, steps: Sequence[tuple[list[int], list[bool]]]) -> None:
        """Each step is every row's token, and whether the row goes on after it."""
        for tokens, unfinished in steps:
            for row, request in list(self._requests.items()):
                request.extend([tokens[row]])
                if not unfinished[row]:
                    self._requests.pop(row).finish()
                    self._lookup.save_if_due()

    def _joined(self, drafts: Sequence[Draft]) -> Draft:
        """A position is kept only if it is in every row."""
        joint = Draft([], [], [], [])
        for at in range(min(len(draft.tokens) for draft in drafts)):
            survival = math.prod(draft.survival[at] for draft in drafts)
            if not survival or any(draft.tokens[at] >= self._vocabulary_size for draft in drafts):
                break
            joint.tokens.append(0)
            joint.survival.append(survival)
            joint.savings.append(survival * max(draft.savings[at] / draft.survival[at] for draft in drafts))
        return joint
