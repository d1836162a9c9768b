"""A model's draft head as a draft network beside prompt lookup."""

from collections import Counter
from collections.abc import Mapping

from echodraft.backends.base import DraftLogits, Head
from echodraft.drafting.likely_tokens import LikelyTokens


class DraftHead:
    in_order = True

    def __init__(self, head: Head, likely: LikelyTokens) -> None:
        self._head, self._likely, self.depth = head, likely, head.depth
        head.set_common_tokens(likely.common())
        self._scripts: dict[int, Counter[str]] = {}
        self._last_tokens: dict[int, int] = {}  # chosen, and not yet read by the model

    def start(self, slot: int, tokens: list[int], *, same_owner: bool) -> None:
        # One owner's tokens must not make another's answers faster, since speed can be observed.
        self._head.note_tokens(slot, (), forget=not same_owner)
        self._scripts[slot] = Counter()
        self.extend(slot, tokens)

    def extend(self, slot: int, tokens: list[int]) -> None:
        self._head.note_tokens(slot, [*self._likely.suggested_by(tokens, self._scripts[slot]), *tokens])
        self._last_tokens[slot] = tokens[-1]

    def step_seconds(self, sequences: int, context: int) -> float:
        return self._head.step_seconds

    def catch_up_seconds(self, slot: int, place: int) -> float:
        return 0.0  # it follows every pass of the model

    def step(self, drafts: Mapping[int, list[int]]) -> Mapping[int, DraftLogits]:
        steps = {slot: (len(draft), draft[-1] if draft else self._last_tokens[slot]) for slot, draft in drafts.items()}
        return self._head.step(dict(sorted(steps.items())))
