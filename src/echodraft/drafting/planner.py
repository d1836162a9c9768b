"""Pricing the rows of the next pass, so that guesses can be valued and then cut to the lengths that pay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from echodraft import _core
from echodraft.drafting.cost import CostModel
from echodraft.drafting.draft import Draft

_REFRESH_PASSES = 8
# A pass that one sequence skips still runs for the others. Beyond its row, its share is saved only if another request
# takes its slot, or it would have been the last to end. While prompts are in prefill, that request must first wait.
_SHARE_SAVED, _SHARE_BESIDE_PREFILL = 2 / 3, 1 / 3


@dataclass(frozen=True)
class Plan:
    """The prices of one pass. Have drafts made under `curve`, and give them to `cut`."""

    curve: _core.CostCurve  # each draft length as one sequence sees it: its share of the pass, and all that it adds
    times: Sequence[float]  # of the whole pass, by its number of drafted rows, over that with none
    rewinds: bool

    def cut(self, drafts: Sequence[Draft], passes_ahead: float = math.inf) -> list[Draft]:
        """Share the pass's rows among the drafts. `passes_ahead` is for a sequence that runs alone: see length.h."""
        offers = [(draft.survival, draft.savings) for draft in drafts]
        lengths = _core.choose_lengths(offers, _core.CostCurve(list(self.times)), self.rewinds, passes_ahead)
        return [draft.first(length) for draft, length in zip(drafts, lengths, strict=True)]

    def price(self, drafted: int) -> float:
        """Return the time that this many drafted tokens add, in passes."""
        return self.times[drafted] - 1


class Planner:
    def __init__(self, costs: CostModel, longest: int, *, rewinds: bool = True) -> None:
        self.costs = costs
        self.longest = longest
        self._rewinds = rewinds
        self._cached: dict[tuple[int, ...], tuple[_core.CostCurve, list[float]]] = {}  # the latest alone

    def plan(self, room: int, context: int, *, sequences: int = 1, prefill_rows: int = 0, prefilling: int = 0) -> Plan:
        """Price a pass with a row for each decoding sequence, `prefill_rows` more, and `room` for drafts.

        The `prefilling` are the other sequences in slots, which will decode once their prefill is done.
        """
        rows, longest = sequences + prefill_rows, min(room, self.longest)
        key = (
            sequences,
            prefill_rows,
            prefilling,
            longest,
            context.bit_length(),
            self.costs.observed // _REFRESH_PASSES,
        )
        if key not in self._cached:
            times = self.costs.curve(rows, longest, context)
            least = share = min(times)
            if sequences + prefilling > 1:
                share = self._share_s(sequences, prefilling, context) / self.costs.seconds(rows, context)
            own = [time - least + share for time in times]
            self._cached = {key: (_core.CostCurve([min(own), *own[1:]]), times)}
        curve, times = self._cached[key]
        # Any number of rows but that of the last pass makes the back end build its graph again.
        reshaping, as_last_pass = self.costs.reshaping, self.costs.last_rows - rows
        prices = [time if drafted == as_last_pass else time + reshaping for drafted, time in enumerate(times)]
        return Plan(curve, prices, self._rewinds)

    def _share_s(self, sequences: int, prefilling: int, context: int) -> float:
        """Return the time saved when one of several sequences needs one pass fewer: a later one, with no prefill."""
        running = sequences + prefilling
        whole = self.costs.seconds(running, context)
        row = min(max(self.costs.seconds(2 * running, context) - whole, 0), whole) / running
        return row + (whole / running - row) * (_SHARE_BESIDE_PREFILL if prefilling else _SHARE_SAVED)
