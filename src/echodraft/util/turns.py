"""A lock that is given in the order in which it was asked for."""

import threading
from itertools import count


class Turns:
    """A plain lock would go straight back to a thread that takes it in a loop."""

    def __init__(self) -> None:
        self._tickets = count()
        self._serving = 0
        self._changed = threading.Condition()

    def __enter__(self) -> None:
        with self._changed:
            ticket = next(self._tickets)
            self._changed.wait_for(lambda: self._serving == ticket)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._serving += 1
            self._changed.notify_all()
