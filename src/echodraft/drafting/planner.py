"""Pricing the rows of the next pass, so that guesses can be valued and then cut to the lengths that pay."""

import math
from collections.abc import Sequence

from echodraft import _core
from echodraft.drafting.cost import CostModel
from echodraft.drafting.rules import Guess

_REFRESH_PASSES = 8
_SHARE_DISCOUNT = 1.5


class Planner:
    """For each pass, call `curve`, have guesses made under it, and give them to `cut`."""

    def __init__(self, costs: CostModel, longest: int, *, rewinds: bool = True) -> None:
        self.costs = costs
        self.longest = longest
        self._rewinds = rewinds
        self._key: tuple[int, ...] = ()
        self._pass_curve = self._own_curve = _core.CostCurve([1.0])
        self._times = [1.0]

    def curve(self, room: int, context: int, *, sequences: int = 1, prefill_rows: int = 0) -> _core.CostCurve:
        """Return the cost of each draft length as one sequence sees it: its share of the pass, and all that it adds.

        The pass has a row for each decoding sequence, `prefill_rows` more, and `room` for drafts.
        """
        longest = min(room, self.longest)
        age = self.costs.observed // _REFRESH_PASSES
        key = (sequences, prefill_rows, longest, context.bit_length(), age)
        if key != self._key:
            self._key = key
            self._times = self.costs.curve(sequences + prefill_rows, longest, context)
            self._pass_curve = _core.CostCurve(self._times)
            # A token that is won beside a prefill saves its share of a later pass, which has no prefill in it.
            scale = self.costs.curve(sequences, prefill_rows, context)[-1] if prefill_rows else 1.0
            least, share = min(self._times), self._share(sequences, scale)
            own = [time - least + share for time in self._times]
            self._own_curve = _core.CostCurve([min(own), *own[1:]])
        return self._own_curve

    def cut(self, guesses: Sequence[Guess], lead: float = math.inf) -> list[Guess]:
        """Share the pass's rows among the guesses. `lead` is for a sequence that runs alone: see length.h."""
        offers = [(guess.survival, guess.savings) for guess in guesses]
        lengths = _core.choose_lengths(offers, self._pass_curve, self._rewinds, lead)
        return [guess.first(length) for guess, length in zip(guesses, lengths, strict=True)]

    def price(self, drafted: int) -> float:
        """Return the time that this many drafted tokens add to the pass just planned, in passes."""
        return self._times[drafted] - 1

    def _share(self, sequences: int, scale: float) -> float:
        """Return the time saved when one sequence needs one pass fewer."""
        least = min(self._times)
        share = least / sequences / scale
        if sequences == 1:
            return share
        # The pass still runs for the others. Beyond this sequence's row, time is saved only if another request takes
        # its slot, or it would have been the last to end.
        row = min((self._times[-1] - least) / max(len(self._times) - 1, 1), share)
        return row + (share - row) / _SHARE_DISCOUNT
