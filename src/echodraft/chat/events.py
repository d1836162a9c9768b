"""What comes up from a request, in order. The last event is a `Finish`."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby

from echodraft.decoding.generation import Outcome, Stats, Step


@dataclass(frozen=True)
class PassProgress:
    """The first event of each pass, if the request's `Delivery` asks for progress."""

    prefilled: int  # tokens of the prompt so far
    stats: Stats


@dataclass(frozen=True)
class Tokens:
    """The tokens of one pass. The events that they complete follow."""

    steps: list[Step]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str  # the next piece of their JSON


@dataclass(frozen=True)
class CallEnd:
    """Every call that starts has one. The arguments that were streamed for a broken call are never valid JSON."""

    index: int
    broken: bool = False  # it was cut off, or it is malformed and its raw text follows as text


@dataclass(frozen=True)
class Finish:
    outcome: Outcome
    called: bool = False  # whether it ended on a whole call
    stop: str | None = None  # the stop string that ended it
    reasoning_tokens: int = 0


def new_call_id() -> str:
    """Mistral's templates insist on nine letters or digits."""
    return secrets.token_hex(5)[:9]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = field(default_factory=new_call_id, compare=False)  # for the message that answers it


Content = Text | Reasoning | CallStart | CallArguments | CallEnd
Event = PassProgress | Tokens | Content | Finish


def calls_in(events: Iterable[Event]) -> list[ToolCall]:
    """Gather the whole calls."""
    calls, name, pieces = [], "", list[str]()
    for event in events:
        if isinstance(event, CallStart):
            name, pieces = event.name, []
        elif isinstance(event, CallArguments):
            pieces.append(event.text)
        elif isinstance(event, CallEnd) and not event.broken:
            calls.append(ToolCall(name, "".join(pieces)))
    return calls


def joined(events: Iterable[Content]) -> list[Content]:
    """Make one event of neighbouring pieces of one text."""
    result: list[Content] = []
    for _, (first, *rest) in groupby(events, type):
        if isinstance(first, CallStart | CallEnd):
            result += [first, *rest]
        else:
            result.append(replace(first, text=first.text + "".join(getattr(each, "text", "") for each in rest)))
    return result
