"""Sending a response so that its timing and sizes say as little as possible about how well drafting went."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from echodraft.chat.events import CallEnd, CallStart, Content, Event, Finish, joined
from echodraft.decoding.generation import Stats
from echodraft.server.exchange import Exchange, last_frames
from echodraft.server.protocols.wire import Reply, encode

TICK_S = 0.05
BOUNDARY_TICKS = 10  # a response ends only after a multiple of this many
_TEXT_BYTES = 128  # of JSON in one frame
_SPARE_BYTES = 384  # in one frame, for that text or else a tool call's name or the usage


@dataclass(frozen=True)
class Pace:
    rate: float | None = None  # tokens a second; no response ends sooner than its length would take at this rate

    def last_tick(self, stats: Stats, now_tick: int) -> int:
        earliest = (stats.first_token_s + stats.output_tokens / self.rate) / TICK_S if self.rate else 0
        return BOUNDARY_TICKS * math.ceil(max(earliest, now_tick) / BOUNDARY_TICKS)

    async def hold(self, stats: Stats, started: float) -> None:
        """Delay a response that is not streamed until a stream would have ended."""
        await _until(started, self.last_tick(stats, math.ceil((time.monotonic() - started) / TICK_S)))

    async def frames(self, exchange: Exchange, reply: Reply, started: float) -> AsyncIterator[bytes]:
        """Send one frame of one size every tick, whether or not there is anything to say."""
        opening = reply.opening()
        size, backlog, tick = len(opening) + _SPARE_BYTES, _Backlog(), 0
        pieces = deque(_padded(opening, size))
        while (
            pieces or not backlog.finish or backlog.events or tick < self.last_tick(backlog.finish.outcome.stats, tick)
        ):
            await _until(started, tick)
            while not exchange.deliveries.empty():
                backlog.add(exchange.deliveries.get_nowait().events)
            pieces += [] if pieces else _padded(reply.chunk(backlog.take()), size)
            yield pieces.popleft()
            tick += 1
        last = (piece for frame in last_frames(reply, backlog.finish) for piece in _padded(frame, size))
        for offset, piece in enumerate(last):
            await _until(started, tick + offset)
            yield piece


class _Backlog:
    """Events that wait for their tick. Neighbours of one kind are joined, and go out in pieces that fit a frame."""

    def __init__(self) -> None:
        self.events: deque[Content] = deque()
        self.finish: Finish | None = None

    def add(self, events: list[Event]) -> None:
        content = [event for event in events if isinstance(event, Content)]
        self.events += joined([self.events.pop(), *content] if self.events else content)
        self.finish = next((event for event in events if isinstance(event, Finish)), self.finish)

    def take(self) -> list[Event]:
        if not self.events:
            return []
        event = self.events.popleft()
        if isinstance(event, CallStart | CallEnd):
            return [event]
        text = event.text[:_TEXT_BYTES]
        while len(encode(text)) > _TEXT_BYTES:
            text = text[: len(text) * 3 // 4]
        if rest := event.text[len(text) :]:
            self.events.appendleft(replace(event, text=rest))
        return [replace(event, text=text)]


async def _until(started: float, tick: int) -> None:
    await asyncio.sleep(started + tick * TICK_S - time.monotonic())


def _padded(frame: bytes, size: int) -> list[bytes]:
    """Pad with white space after the JSON, which every parser ignores, or else with a comment line.

    Only a frame that repeats the whole text, as some protocols end with, takes more than one piece.
    """
    length = size * math.ceil((len(frame) + 2) / size)
    if frame.endswith(b"}\n\n"):
        padded = frame[:-2].ljust(length - 2) + b"\n\n"
    else:
        padded = b":".ljust(length - len(frame) - 1) + b"\n" + frame
    return [padded[at : at + size] for at in range(0, length, size)]
