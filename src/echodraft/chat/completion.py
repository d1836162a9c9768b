"""One request on its way up: the loop's updates become events."""

from collections.abc import Iterable

from echodraft.chat.events import CallEnd, Content, Event, Finish, Reasoning, Text, Tokens, joined
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.text import TextStream
from echodraft.decoding.generation import Generation, Outcome, Step
from echodraft.drafting.lookup import Lookup


class Completion:
    """Give `generation` to the scheduler, and each of its updates to `read`."""

    def __init__(
        self, generation: Generation, lookup: Lookup, stream: TextStream, parser: Parser | None, parallel_calls: bool
    ) -> None:
        self.generation, self.lookup = generation, lookup
        self._stream = stream
        self._parser = parser
        self._parallel_calls = parallel_calls
        self._called = False
        self._reasoning_tokens = 0

    def read(self, steps: list[Step], outcome: Outcome | None) -> list[Event]:
        content = [event for step in steps for event in self._parsed([step.token], final=False)]
        content += self._parsed([], final=True) if outcome else []
        content += self._parser.finish(outcome.reason) if self._parser and outcome else []
        events: list[Event] = [Tokens(steps)] if steps else []
        for event in joined(content):
            if self._parallel_calls or not self._called or isinstance(event, Text | Reasoning):
                events.append(event)
                self._called |= isinstance(event, CallEnd) and not event.broken
        if outcome:
            events.append(
                Finish(
                    outcome, self._called and outcome.reason == "stop", self._stream.stopped_by, self._reasoning_tokens
                )
            )
        return events

    def _parsed(self, tokens: list[int], *, final: bool) -> list[Content]:
        text = self._stream.add(tokens, final=final)
        if not self._parser:
            return [Text(text)] if text else []
        reasoned = self._parser.reasoning
        events = self._parser.feed(text)
        self._reasoning_tokens += len(tokens) * (reasoned or self._parser.reasoning)
        return events


def text_of(events: Iterable[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, Text))


def steps_of(events: Iterable[Event]) -> list[Step]:
    return [step for event in events if isinstance(event, Tokens) for step in event.steps]


def outcome_of(events: list[Event]) -> Outcome:
    assert isinstance(events[-1], Finish)
    return events[-1].outcome
