"""Passing text or reasoning on without the white space that only pads a marker."""

from collections.abc import Callable

from echodraft.chat.events import Content


class TextEmitter:
    """White space is held back until more text shows that it is not just a marker's margin."""

    def __init__(self, kind: Callable[[str], Content], events: list[Content], trims: bool) -> None:
        self._kind, self._events = kind, events
        self.trims = trims  # whether white space before the first text is dropped
        self._spaces: list[str] = []
        self._started = False

    def add(self, text: str) -> None:
        if body := text.rstrip():
            whole = "".join([*self._spaces, body])
            self._events.append(self._kind(whole.lstrip() if self.trims and not self._started else whole))
            self._spaces, self._started = [], True
        if len(body) < len(text):
            self._spaces.append(text[len(body) :])

    def part(self) -> None:
        """Keep the next message's text apart from what there is."""
        if self._started and not self._spaces:
            self._spaces.append("\n")

    def flush(self) -> None:
        if self._spaces and (self._started or not self.trims):
            self._events.append(self._kind("".join(self._spaces)))
