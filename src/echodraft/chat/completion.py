"""One request on its way up: the loop's updates become events."""

from collections.abc import Iterable
from dataclasses import dataclass

from echodraft.chat.events import CallEnd, Content, Event, Finish, Prefill, Reasoning, Text, Tokens, joined
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.text import TextStream
from echodraft.decoding.generation import FinishReason, Generation, Outcome, Stats, Step, Update


@dataclass(frozen=True)
class Chunk:
    """What one pass added. Text lags the tokens while a character or a possible stop string is incomplete."""

    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the end token
    finish_reason: FinishReason
    stats: Stats


class Completion:
    """Give `generation` to the scheduler, and each of its updates to `read`."""

    def __init__(self, generation: Generation, stream: TextStream, parser: Parser | None, parallel_calls: bool) -> None:
        self.generation = generation
        self._stream = stream
        self._parser = parser
        self._parallel_calls = parallel_calls
        self._called = False
        self._reasoning_tokens = 0

    def read(self, update: Update) -> list[Event]:
        steps, outcome, prompt_read = update
        if not steps and not outcome:
            return [Prefill(prompt_read)]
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


def chunk_of(events: list[Event]) -> Chunk:
    return Chunk(text_of(events), [step.token for step in steps_of(events)])


def result_of(events: list[Event]) -> Result:
    whole, outcome = chunk_of(events), outcome_of(events)
    return Result(whole.text, whole.tokens, outcome.reason, outcome.stats)
