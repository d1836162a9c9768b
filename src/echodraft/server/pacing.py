"""Sending a response so that its timing and sizes say as little as possible about how well drafting went."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from echodraft.chat.events import CallStart, Content, Event, Finish, Tokens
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
        size, backlog, tick = len(opening) + _SPARE_BYTES, _Backlog(), 1
        yield _padded(opening, size)
        while not backlog.finish or backlog.events or tick < self.last_tick(backlog.finish.outcome.stats, tick):
            await _until(started, tick)
            while not exchange.events.empty():
                backlog.add(exchange.events.get_nowait())
            yield _padded(reply.chunk(backlog.take()), size)
            tick += 1
        for offset, frame in enumerate(last_frames(reply, backlog.finish)):
            await _until(started, tick + offset)
            yield _padded(frame, size)


class _Backlog:
    """Events that wait for their tick. Neighbours of one kind are joined, and go out in pieces that fit a frame."""

    def __init__(self) -> None:
        self.events: deque[Content] = deque()
        self.finish: Finish | None = None

    def add(self, events: list[Event]) -> None:
        for event in events:
            last = self.events[-1] if self.events else None
            if isinstance(event, Finish):
                self.finish = event
            elif isinstance(event, Tokens):
                continue
            elif isinstance(event, CallStart) or isinstance(last, CallStart) or not isinstance(last, type(event)):
                self.events.append(event)
            else:
                self.events[-1] = replace(last, text=last.text + event.text)

    def take(self) -> list[Event]:
        if not self.events:
            return []
        event = self.events.popleft()
        if isinstance(event, CallStart):
            return [event]
        text = event.text[:_TEXT_BYTES]
        while len(encode(text)) > _TEXT_BYTES:
            text = text[: len(text) * 3 // 4]
        if rest := event.text[len(text) :]:
            self.events.appendleft(replace(event, text=rest))
        return [replace(event, text=text)]


async def _until(started: float, tick: int) -> None:
    await asyncio.sleep(started + tick * TICK_S - time.monotonic())


def _padded(frame: bytes, size: int) -> bytes:
    """Pad with white space after the JSON, which every parser ignores, or else with a comment line."""
    if frame.endswith(b"}\n\n"):
        return frame[:-2].ljust(size - 2) + b"\n\n"
    return b":".ljust(size - len(frame) - 1) + b"\n" + frame
