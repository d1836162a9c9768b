"""Holding back or dropping events that a protocol's clients must not see yet, or at all."""

from collections.abc import Callable

from echodraft.chat.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text, Tokens

EventFilter = Callable[[list[Event]], list[Event]]


class CallGate:
    """Keeps a broken call from looking whole in a stream.

    The calls of functions for which `holds` is true pass only once they have ended, and only if they are whole. Any
    other call begins with its first arguments, since clients take a call with none for a call with an empty object.
    """

    def __init__(self, holds: Callable[[str], bool] = lambda name: False) -> None:
        self._holds = holds
        self._held: list[Event] = []
        self._until_end = False

    def __call__(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, CallStart):
                self._held, self._until_end = [event], self._holds(event.name)
            elif not self._held or not isinstance(event, CallArguments | CallEnd):
                passed.append(event)
            elif isinstance(event, CallArguments) and (self._until_end or not event.text.strip()):
                self._held.append(event)
            else:
                is_broken = isinstance(event, CallEnd) and event.broken
                if not is_broken:
                    passed += [*self._held, event]
                self._held = []
        return passed


class Echo:
    """Begins the answer with the text that it continues."""

    def __init__(self, inner: EventFilter, text: str) -> None:
        self._inner = inner
        self._first: list[Event] = [Text(text)] if text else []

    def __call__(self, events: list[Event]) -> list[Event]:
        first, self._first = self._first, []
        return [*first, *self._inner(events)]


def without_reasoning(inner: EventFilter) -> EventFilter:
    return lambda events: [event for event in inner(events) if not isinstance(event, Reasoning)]


class ThinkTags:
    """Shows reasoning in the text, between tags, for clients that look for it there."""

    def __init__(self, inner: EventFilter, *, keeps_reasoning: bool) -> None:
        self._inner, self._keeps_reasoning, self._open = inner, keeps_reasoning, False

    def __call__(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in self._inner(events):
            thinks = isinstance(event, Reasoning)
            if thinks != self._open and not isinstance(event, Tokens):
                passed.append(Text("<think>" if thinks else "</think>"))
                self._open = thinks
            if isinstance(event, Reasoning):
                passed.append(Text(event.text))
            if self._keeps_reasoning or not thinks:
                passed.append(event)
        return passed
