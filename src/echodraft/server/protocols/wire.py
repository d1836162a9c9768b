"""What the server needs from a protocol, and the server-sent events that they all stream in."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from echodraft.chat.events import Event, Finish
from echodraft.chat.request import ChatRequest
from echodraft.server.bodies import Schema
from echodraft.server.errors import ApiError

Json = dict[str, Any]


@dataclass(frozen=True)
class Speaker:
    model: str
    pieces: Sequence[bytes]
    discreet: bool  # whether to withhold everything that depends on how well drafting went


class Reply(Protocol):
    """One response. A stream is its opening, a chunk for each group of events, and its closing or its failure."""

    def whole(self, events: list[Event]) -> Json: ...

    def opening(self) -> bytes: ...

    def chunk(self, events: list[Event]) -> bytes:
        """With no events, this is a chunk that says nothing."""

    def closing(self, finish: Finish) -> list[bytes]: ...

    def failure(self, error: ApiError) -> list[bytes]: ...


class Body(Schema):
    stream: bool = False

    def request(self) -> ChatRequest:
        raise NotImplementedError

    def reply(self, speaker: Speaker) -> Reply:
        raise NotImplementedError


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def frame(value: object) -> bytes:
    return b"data: " + encode(value) + b"\n\n"
