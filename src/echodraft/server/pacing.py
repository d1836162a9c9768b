"""Sending a response so that its timing and sizes say as little as possible about how well drafting went."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from echodraft.chat.completion import steps_of
from echodraft.chat.events import CallArguments, Content, Event, Finish, Reasoning, Text, Tokens, joined
from echodraft.decoding.generation import Stats
from echodraft.protocols.wire import Reply, encode
from echodraft.server.exchange import Exchange, Parcel, last_frames

TICK_S = 0.05
BOUNDARY_TICKS = 10  # a discreet response ends only after a multiple of this many

# The parts of a frame's size, in bytes.
_MOST_ENVELOPE = 640  # a stream's opening stands for the envelope, unless it is long because it echoes the request
_SPARE = 384  # for text, or else a tool call's name or the usage
_SPARE_FOR_TIMINGS = 448
_TEXT = 128  # as JSON, within the spare bytes
_TOKEN_ID = 7
_LOGPROB = 100
_TOKENS_WITH_LOGPROBS = 4  # that a frame has room for


@dataclass(frozen=True)
class Pace:
    """Every pace sends pieces of one size on a fixed tick.

    A discreet one also withholds the fields that show how drafting went, and ends only on a boundary.
    """

    rate: float | None = None  # tokens a second; no response ends sooner than its length would take at this rate
    discreet: bool = True

    def last_tick(self, stats: Stats, now_tick: int) -> int:
        earliest = (stats.first_token_s + stats.output_tokens / self.rate) / TICK_S if self.rate else 0
        return BOUNDARY_TICKS * math.ceil(max(earliest, now_tick) / BOUNDARY_TICKS)

    def hold_s(self, stats: Stats, elapsed_s: float) -> float:
        """Return how much longer to delay a response that is not streamed, so that it ends when a stream would."""
        return self.last_tick(stats, math.ceil(elapsed_s / TICK_S)) * TICK_S - elapsed_s

    async def frames(self, exchange: Exchange, reply: Reply, top_logprobs: int | None) -> AsyncIterator[bytes]:
        """Send one piece of one size every tick, whether or not there is anything to say."""
        started, opening = time.monotonic(), reply.opening()
        token_bytes = _TOKEN_ID if top_logprobs is None else _LOGPROB * (1 + top_logprobs)
        for_logprobs = 0 if top_logprobs is None else _TOKENS_WITH_LOGPROBS * token_bytes
        size = min(len(opening), _MOST_ENVELOPE) + _SPARE + (0 if self.discreet else _SPARE_FOR_TIMINGS + for_logprobs)
        backlog = _Backlog(
            room=_TEXT if self.discreet else _SPARE + for_logprobs,
            token_bytes=token_bytes if reply.shows_tokens and not self.discreet else 0,
        )
        for piece in _padded(opening, size):  # it tells nothing of the answer, so all of it goes at once
            yield piece
        pieces, tick = deque[bytes](), 1
        while True:
            await _until(started, tick)
            while not exchange.parcels.empty():
                backlog.add(exchange.parcels.get_nowait())
            finish = backlog.finish
            if finish and not self.discreet:
                break
            if finish and not (pieces or backlog.waiting) and tick >= self.last_tick(finish.outcome.stats, tick):
                break
            pieces += [] if pieces else _padded(backlog.next_chunk(reply), size)
            yield pieces.popleft()
            tick += 1
        while backlog.waiting:
            pieces += _padded(backlog.next_chunk(reply), size)
        pieces += (piece for frame in last_frames(reply, finish) for piece in _padded(frame, size))
        for offset, piece in enumerate(pieces):
            await _until(started, tick + offset * self.discreet)
            yield piece


@dataclass(frozen=True)
class _Unit:
    """What must go out in one frame."""

    events: list[Event]
    notes: dict[str, Any]
    size: int  # in bytes, about


class _Backlog:
    """Events that wait for their tick. Long texts are split, and short neighbours joined, to fill a frame's `room`."""

    def __init__(self, room: int, token_bytes: int) -> None:
        """With no `token_bytes`, tokens are left out."""
        self._room, self._token_bytes = room, token_bytes
        self.waiting: deque[_Unit] = deque()
        self.finish: Finish | None = None

    def add(self, parcel: Parcel) -> None:
        events, notes = parcel
        content = joined(event for event in events if isinstance(event, Content))
        if self._token_bytes and (steps := steps_of(events)):  # tokens stay with their text
            size = self._token_bytes * len(steps) + sum(map(self._size, content))
            self.waiting.append(_Unit([Tokens(steps), *content], notes, size))
        elif content:
            first, *rest = (part for each in content for part in self._split(each))
            self.waiting.append(_Unit([first], notes, self._size(first)))
            self.waiting += (_Unit([part], {}, self._size(part)) for part in rest)
        elif notes:  # each report of progress has a frame to itself, or only the last would be seen
            self.waiting.append(_Unit([], notes, self._room if "prompt_progress" in notes else 0))
        self.finish = next((event for event in events if isinstance(event, Finish)), self.finish)

    def next_chunk(self, reply: Reply) -> bytes:
        units, size = list[_Unit](), 0
        while self.waiting and (not units or size + self.waiting[0].size <= self._room):
            units.append(self.waiting.popleft())
            size += units[-1].size
        events = [event for unit in units for event in unit.events]
        said: list[Event] = [Tokens(steps)] if (steps := steps_of(events)) else []
        said += joined(event for event in events if isinstance(event, Content))
        notes = {name: note for unit in units for name, note in unit.notes.items()}
        if "sources" in notes:
            notes["sources"] = [run for unit in units for run in unit.notes.get("sources", ())]
        return reply.chunk(said, **notes)

    def _size(self, event: Content) -> int:
        """The start or the end of a call has a frame to itself."""
        return len(encode(event.text)) - 2 if isinstance(event, Text | Reasoning | CallArguments) else self._room

    def _split(self, event: Content) -> Iterator[Content]:
        if not isinstance(event, Text | Reasoning | CallArguments):
            yield event
            return
        at = 0
        while at < len(event.text):
            text = event.text[at : at + self._room]
            while len(encode(text)) > self._room:
                text = text[: len(text) * 3 // 4]
            yield replace(event, text=text)
            at += len(text)


async def _until(started: float, tick: int) -> None:
    await asyncio.sleep(started + tick * TICK_S - time.monotonic())


def _padded(frame: bytes, size: int) -> list[bytes]:
    """Pad with white space after the JSON, which every parser ignores, or else with a comment line.

    A frame that is too long, as when a protocol ends by repeating the whole text, takes several pieces.
    """
    length = size * math.ceil((len(frame) + 2) / size)
    if frame.endswith(b"}\n\n"):
        padded = frame[:-2].ljust(length - 2) + b"\n\n"
    else:
        padded = b":".ljust(length - len(frame) - 1) + b"\n" + frame
    return [padded[at : at + size] for at in range(0, length, size)]
