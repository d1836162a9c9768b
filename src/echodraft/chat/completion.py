"""Turning the decoding loop's updates for one request into events."""

from collections.abc import Iterable

from echodraft.chat.events import CallEnd, Content, Event, Finish, Reasoning, Text, Tokens, calls_in, joined
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.request import Tools
from echodraft.chat.text_stream import TextStream
from echodraft.decoding.generation import Generation, Outcome, Step
from echodraft.drafting.lookup import Lookup


class Completion:
    """Give `generation` to the scheduler, and each of its updates to `read`."""

    def __init__(
        self, generation: Generation, lookup: Lookup, stream: TextStream, parser: Parser | None, tools: Tools
    ) -> None:
        self.generation, self.lookup = generation, lookup
        self._stream = stream
        self._parser = parser
        self._tools = tools
        self._call: list[Content] = []  # the events of the call that is being written
        self._called = False
        self._reasoning_tokens = 0

    def read(self, steps: list[Step], outcome: Outcome | None) -> list[Event]:
        content = [event for step in steps for event in self._parsed([step.token], final=False)]
        if outcome:
            content += self._parsed([], final=True)
            if self._stream.stopped_by:  # perhaps in text that was held back until now, as it might have been a marker
                outcome = outcome._replace(reason="stop")
            if self._parser:
                content += self._parser.finish(outcome.reason)
        events: list[Event] = [Tokens(steps)] if steps else []
        for event in joined(content):
            if isinstance(event, Text | Reasoning):
                events.append(event)
            elif self._tools.parallel or not self._called:
                self._follow_call(event)
                events.append(event)
        if outcome:
            called = self._called and outcome.reason == "stop"
            events.append(Finish(outcome, called, self._stream.stopped_by, self._reasoning_tokens))
        return events

    def _follow_call(self, event: Content) -> None:
        self._call.append(event)
        if not isinstance(event, CallEnd):
            return
        whole = calls_in(self._call)
        self._call = []
        for call in whole:
            self._called = True
            function = next(each for each in self._tools.callable() if each["name"] == call.name)
            if function.get("strict"):
                from echodraft.chat.grammar.schema_check import check_strict_call  # jsonschema is slow to import

                check_strict_call(call, function.get("parameters") or {})

    def _parsed(self, tokens: list[int], *, final: bool) -> list[Content]:
        text = self._stream.add(tokens, final=final)
        if not self._parser:
            return [Text(text)] if text else []
        was_reasoning = self._parser.reasoning
        events = self._parser.feed(text)
        if was_reasoning or self._parser.reasoning:
            self._reasoning_tokens += len(tokens)
        return events


def text_of(events: Iterable[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, Text))


def steps_of(events: Iterable[Event]) -> list[Step]:
    return [step for event in events if isinstance(event, Tokens) for step in event.steps]


def outcome_of(events: list[Event]) -> Outcome:
    assert isinstance(events[-1], Finish)
    return events[-1].outcome
