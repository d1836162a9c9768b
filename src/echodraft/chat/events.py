"""What comes up from a request, in order. The last event is a `Finish`."""

from dataclasses import dataclass

from echodraft.decoding.generation import Outcome, Step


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
class Finish:
    outcome: Outcome
    called: bool = False  # whether it ended on a whole call


Content = Text | Reasoning | CallStart | CallArguments
Event = Tokens | Content | Finish
