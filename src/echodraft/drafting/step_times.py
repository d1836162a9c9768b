"""How long a draft head's latest steps took."""

from collections import deque

_TIMED_STEPS = 16
_IDLE_PASSES = 32  # after which the times are forgotten


class StepTimes:
    """A head that seems too slow to pay is not run, so it would never show that the machine was only busy.

    So the times of an idle head are forgotten. Its next step then counts as free, and is timed afresh.
    """

    def __init__(self) -> None:
        self._seconds = deque[float](maxlen=_TIMED_STEPS)
        self._idle_passes = 0

    @property
    def latest(self) -> list[float]:
        return list(self._seconds) or [0.0]

    def add(self, seconds: float) -> None:
        self._seconds.append(seconds)
        self._idle_passes = 0

    def count_pass(self) -> None:
        self._idle_passes += 1
        if self._idle_passes == _IDLE_PASSES:
            self.clear()

    def clear(self) -> None:
        self._seconds.clear()
