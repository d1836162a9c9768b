"""One request on its way up: the loop's updates become events."""

from collections.abc import Iterable
from dataclasses import dataclass

from echodraft.chat.events import CallStart, Event, Finish, Text, Tokens
from echodraft.chat.parser import Parser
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

    def __init__(self, generation: Generation, stream: TextStream, parser: Parser | None) -> None:
        self.generation = generation
        self._stream = stream
        self._parser = parser
        self._called = False

    def read(self, update: Update) -> list[Event]:
        steps, outcome = update
        text = self._stream.add((step.token for step in steps), final=bool(outcome))
        events: list[Event] = [Tokens(steps)] if steps else []
        if self._parser:
            events += self._parser.feed(text)
            events += self._parser.finish() if outcome else []
            self._called |= any(isinstance(event, CallStart) for event in events)
        elif text:
            events.append(Text(text))
        return [*events, Finish(outcome, self._called and outcome.reason == "stop")] if outcome else events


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
