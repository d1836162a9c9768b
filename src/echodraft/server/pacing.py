"""Sending a response so that its timing and sizes say as little as possible about how well drafting went."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from echodraft.chat.completion import steps_of
from echodraft.chat.events import CallArguments, Content, Event, Finish, Reasoning, Text, Tokens, joined
from echodraft.protocols.responder import Answer
from echodraft.protocols.wire import ReplyWriter, encode
from echodraft.server.exchange import EventGroup, Exchange, last_frames

TICK_S = 0.05
BOUNDARY_TICKS = 10  # a response that hides drafting ends only after a multiple of this many

# The parts of a frame's size, in bytes.
_MOST_ENVELOPE = 640  # a stream's opening stands for the envelope, unless it is long because it echoes the request
_SPARE = 384  # for text, or else a tool call's name or the usage
_SPARE_FOR_TIMINGS = 448
_TEXT = 128  # as JSON, within the spare bytes
_TOKEN_ID = 7
_LOGPROB = 100
_TOKENS_WITH_LOGPROBS = 4  # that a frame has room for
_WHOLE = 512  # of a response that is not streamed, for each tick and each answer


@dataclass(frozen=True)
class Pace:
    """Under every pace, a response's size follows from its duration, and that from the answer's length.

    A stream has one piece of one size for each tick. A whole response is padded to so many bytes for each tick. Neither
    ends before plain decoding would have. What only repeats the request takes no time, since its size is no secret.

    With `hides_drafting`, it also withholds the fields that show how drafting went, and ends only on a boundary.
    """

    rate: float | None = None  # tokens a second; no response ends sooner than its length would take at this rate
    hides_drafting: bool = True
    is_stopping: Callable[[], bool] = lambda: (
        False
    )  # whether the server is stopping, so that a held answer would be lost

    async def frames(self, exchange: Exchange, reply: ReplyWriter, top_logprobs: int | None) -> AsyncIterator[bytes]:
        """Send one piece of one size every tick, whether or not there is anything to say."""
        started = _now()
        opening = reply.opening()
        size = min(len(opening), _MOST_ENVELOPE) + _SPARE
        backlog = _Backlog(room=_TEXT, token_bytes=0)
        if not self.hides_drafting:
            size += _SPARE_FOR_TIMINGS + _room_for_logprobs(top_logprobs)
            token_bytes = _token_bytes(top_logprobs) if reply.shows_tokens else 0
            backlog = _Backlog(_SPARE + _room_for_logprobs(top_logprobs), token_bytes)
        for piece in _padded(opening, size):  # it tells nothing of the answer, so all of it goes at once
            yield piece
        pieces, tick = deque[bytes](), 1
        while True:
            await _until(started, tick)
            while not exchange.pending.empty():
                backlog.add(exchange.pending.get_nowait())
            finish = backlog.finish
            if finish:
                all_is_sent = not pieces and not backlog.waiting
                if self.is_stopping() or (all_is_sent and tick >= self._last_tick([exchange], started, tick)):
                    break
            if not pieces:
                pieces += _padded(backlog.next_chunk(reply), size)
            yield pieces.popleft()
            tick += 1
        while backlog.waiting:  # only when the server is stopping
            pieces += _padded(backlog.next_chunk(reply), size)
        for frame in last_frames(reply, finish):
            pieces += _padded(frame, size)
        echoed = reply.echoed_bytes // size
        for index, piece in enumerate(pieces):
            if not self.is_stopping():
                await _until(started, tick + max(index - echoed, 0))
            yield piece

    async def whole(
        self, data: bytes, exchanges: Sequence[Exchange], answers: Sequence[Answer], watcher: asyncio.Task[None]
    ) -> bytes:
        """Hold a response that is not streamed, and return it padded with white space, which JSON ignores."""
        per_tick = sum(_WHOLE + _room_for_logprobs(answer.request.top_logprobs) for answer in answers)
        echoed = sum(answer.reply.echoed_bytes for answer in answers) // per_tick
        ticks = await self.hold(exchanges, watcher, math.ceil(len(data) / per_tick) - echoed)
        return data.ljust((ticks + echoed) * per_tick)

    async def hold(self, exchanges: Sequence[Exchange], watcher: asyncio.Task[None], least_ticks: int = 0) -> int:
        """Wait until the response to these ended exchanges may go, or its client has gone. Returns that tick."""
        started = exchanges[0].started
        now_tick = math.ceil((_now() - started) / TICK_S)
        last_tick = self._last_tick(exchanges, started, max(now_tick, least_ticks))
        for tick in range(now_tick, last_tick + 1):
            if watcher.done() or self.is_stopping():
                break
            await _until(started, tick)
        return last_tick

    def _last_tick(self, exchanges: Sequence[Exchange], started: float, least_tick: int) -> int:
        ends = [exchange.plain_end for exchange in exchanges]
        if self.rate:
            for exchange in exchanges:
                stats = exchange.stats
                ends.append(exchange.started + stats.first_token_s + stats.output_tokens / self.rate)
        ticks = max((max(ends) - started) / TICK_S, least_tick)
        boundary = BOUNDARY_TICKS if self.hides_drafting else 1
        return boundary * math.ceil(ticks / boundary)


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

    def add(self, group: EventGroup) -> None:
        events, notes = group
        content = joined(event for event in events if isinstance(event, Content))
        steps = steps_of(events)
        if self._token_bytes and steps:  # tokens stay with their text
            size = self._token_bytes * len(steps) + sum(map(self._size, content))
            self.waiting.append(_Unit([Tokens(steps), *content], notes, size))
        elif content:
            first, *rest = (part for each in content for part in self._split(each))
            self.waiting.append(_Unit([first], notes, self._size(first)))
            self.waiting += (_Unit([part], {}, self._size(part)) for part in rest)
        elif notes:  # each report of progress has a frame to itself, or only the last would be seen
            self.waiting.append(_Unit([], notes, self._room if "prompt_progress" in notes else 0))
        self.finish = next((event for event in events if isinstance(event, Finish)), self.finish)

    def next_chunk(self, reply: ReplyWriter) -> bytes:
        units, size = list[_Unit](), 0
        while self.waiting and (not units or size + self.waiting[0].size <= self._room):
            units.append(self.waiting.popleft())
            size += units[-1].size
        events = [event for unit in units for event in unit.events]
        steps = steps_of(events)
        merged: list[Event] = [Tokens(steps)] if steps else []
        merged += joined(event for event in events if isinstance(event, Content))
        notes = {name: note for unit in units for name, note in unit.notes.items()}
        if "sources" in notes:
            notes["sources"] = [run for unit in units for run in unit.notes.get("sources", ())]
        return reply.chunk(merged, **notes)

    def _size(self, event: Content) -> int:
        """The start or the end of a call has a frame to itself."""
        if isinstance(event, Text | Reasoning | CallArguments):
            return len(encode(event.text)) - len('""')
        return self._room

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


def _token_bytes(top_logprobs: int | None) -> int:
    return _TOKEN_ID if top_logprobs is None else _LOGPROB * (1 + top_logprobs)


def _room_for_logprobs(top_logprobs: int | None) -> int:
    return 0 if top_logprobs is None else _TOKENS_WITH_LOGPROBS * _token_bytes(top_logprobs)


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _until(started: float, tick: int) -> None:
    await asyncio.sleep(started + tick * TICK_S - _now())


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
