"""Estimating how much sooner drafts let a generation end. A paced response is held for that long."""

import statistics

from echodraft.decoding.generation import Generation


class SavedTime:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._plain_passes_s: list[float] = []  # how long each of its passes would have taken with no drafts
        self._added = 0.0  # by drafts, in plain passes
        self._charged = 0.0  # the same, as the loop has counted it

    def note_pass(self, seconds: float, slowdown: float) -> None:
        """`slowdown` is the cost curve's factor for the pass's drafted rows.

        The loop's own count of a draft's cost errs low on purpose, but only it includes a draft network's time.
        """
        charged = self._generation.stats.accepted - self._generation.passes_ahead
        slowdown = max(slowdown, 1 + charged - self._charged)
        self._charged = charged
        self._added += slowdown - 1
        self._plain_passes_s.append(seconds / slowdown)

    @property
    def seconds(self) -> float:
        """The median keeps a stall, or another request's prefill, from counting for every accepted token."""
        if not self._plain_passes_s:
            return 0.0
        return max(self._generation.stats.accepted - self._added, 0) * statistics.median(self._plain_passes_s)
