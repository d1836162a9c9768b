"""Pricing the rows of the next pass, so that guesses can be valued and then cut to the lengths that pay."""

import math
from collections.abc import Sequence

from echodraft import _core
from echodraft.drafting.cost import CostModel
from echodraft.drafting.rules import Guess

_REFRESH_PASSES = 8
# A pass that one sequence skips still runs for the others. Beyond its row, its share is saved only if another request
# takes its slot, or it would have been the last to end. While prompts are being read, that request must first wait.
_SHARE_SAVED, _SHARE_BESIDE_READERS = 2 / 3, 1 / 3


class Planner:
    """For each pass, call `curve`, have guesses made under it, and give them to `cut`."""

    def __init__(self, costs: CostModel, longest: int, *, rewinds: bool = True) -> None:
        self.costs = costs
        self.longest = longest
        self._rewinds = rewinds
        self._key: tuple[int, ...] = ()
        self._own_curve = _core.CostCurve([1.0])
        self._rows = 1  # without drafts
        self._times = self._next_times = [1.0]

    def curve(
        self, room: int, context: int, *, sequences: int = 1, prefill_rows: int = 0, readers: int = 0
    ) -> _core.CostCurve:
        """Return the cost of each draft length as one sequence sees it: its share of the pass, and all that it adds.

        The pass has a row for each decoding sequence, `prefill_rows` more, and `room` for drafts. The `readers` are
        the other sequences in slots, which will decode once their prompts are read.
        """
        longest = min(room, self.longest)
        age = self.costs.observed // _REFRESH_PASSES
        key = (sequences, prefill_rows, readers, longest, context.bit_length(), age)
        if key != self._key:
            self._key = key
            self._rows = rows = sequences + prefill_rows
            self._times = self.costs.curve(rows, longest, context)
            least = share = min(self._times)
            if sequences + readers > 1:
                share = self._share_s(sequences, readers, context) / self.costs.seconds(rows, context)
            own = [time - least + share for time in self._times]
            self._own_curve = _core.CostCurve([min(own), *own[1:]])
        reshaping, repeat = self.costs.reshaping, self.costs.last_rows - self._rows
        self._next_times = [time + reshaping * (drafted != repeat) for drafted, time in enumerate(self._times)]
        return self._own_curve

    def cut(self, guesses: Sequence[Guess], lead: float = math.inf) -> list[Guess]:
        """Share the pass's rows among the guesses. `lead` is for a sequence that runs alone: see length.h."""
        offers = [(guess.survival, guess.savings) for guess in guesses]
        lengths = _core.choose_lengths(offers, _core.CostCurve(self._next_times), self._rewinds, lead)
        return [guess.first(length) for guess, length in zip(guesses, lengths, strict=True)]

    def price(self, drafted: int) -> float:
        """Return the time that this many drafted tokens add to the pass just planned, in passes."""
        return self._next_times[drafted] - 1

    def _share_s(self, sequences: int, readers: int, context: int) -> float:
        """Return the time saved when one of several sequences needs one pass fewer: a later one, with no prefill."""
        running = sequences + readers
        whole = self.costs.seconds(running, context)
        row = min(max(self.costs.seconds(2 * running, context) - whole, 0), whole) / running
        return row + (whole / running - row) * (_SHARE_BESIDE_READERS if readers else _SHARE_SAVED)
