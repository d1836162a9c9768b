"""One request on the event loop: its events, as they wait to be sent, with notes on how the work goes."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.events import Event, Finish, PassProgress, Reasoning, Text, Tokens
from echodraft.decoding.generation import Outcome, Stats
from echodraft.engine.handle import Handle
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.filters import EventFilter
from echodraft.protocols.wire import Body, Json, ReplyWriter, timings

HEARTBEAT_S = 3.0  # clients and proxies give up on a stream that is silent, as it is during a long prefill


class EventGroup(NamedTuple):
    events: list[Event]
    notes: dict[str, Any]  # further fields for their chunk


class Exchange:
    """Read its `pending`. `ended` hears of its end even if nobody does. They have the notes that `noting` asks for."""

    def __init__(self, handle: Handle, filter: EventFilter, ended: Callable[[Outcome], None], noting: Body) -> None:
        self.pending: asyncio.Queue[EventGroup] = asyncio.Queue()
        self.handle, self.failed = handle, False
        self._filter, self._ended, self._noting = filter, ended, noting
        self._loop = asyncio.get_running_loop()
        self.started = self._loop.time()
        # These two are known once it has ended.
        self.stats = Stats()
        self.plain_end = math.inf  # when that would have been, had nothing been drafted
        self._noted_tokens = -1  # of the prompt
        self._following = asyncio.create_task(self._follow())

    async def frames(self, reply: ReplyWriter, heartbeat_s: float | None) -> AsyncIterator[bytes]:
        """Stream the events as soon as they come, and an empty one after each silence of `heartbeat_s`."""
        yield reply.opening()
        spoke = self._loop.time()
        while True:
            events, notes = EventGroup([], {})
            with suppress(asyncio.TimeoutError):
                events, notes = await asyncio.wait_for(self.pending.get(), heartbeat_s)
            said: list[Event] = [event for event in events if not isinstance(event, Finish)]
            tells = any(reply.shows_tokens or not isinstance(event, Tokens) for event in said)
            heartbeat_is_due = heartbeat_s is not None and self._loop.time() - spoke >= heartbeat_s
            if tells or notes or heartbeat_is_due:
                yield reply.chunk(said, **notes)
                spoke = self._loop.time()
            if events and isinstance(finish := events[-1], Finish):
                yield b"".join(last_frames(reply, finish))
                return

    async def _follow(self) -> None:
        try:
            async for events in self.handle:
                told = self._deliver(events)
            outcome = outcome_of(told)
        except Exception as error:  # the request's own, or one in reading its answer
            self.handle.cancel()
            outcome = await asyncio.wrap_future(self.handle.ended)
            outcome = outcome._replace(error=error, cancelled=outcome.cancelled and error is outcome.error)
            self.failed = True
            self.pending.put_nowait(EventGroup([Finish(outcome)], {}))
        self.stats = outcome.stats
        self.plain_end = self._loop.time() + self.handle.saved_s
        self._ended(outcome)

    def _deliver(self, events: list[Event]) -> list[Event]:
        notes: dict[str, Any] = {}
        if events and isinstance(progress := events[0], PassProgress):
            for report in self._prefill_reports(progress) if self._noting.return_progress else ():
                self.pending.put_nowait(EventGroup([], {"prompt_progress": report}))
            events = events[1:]
            notes |= {"timings": timings(progress.stats)} if self._noting.timings_per_token and steps_of(events) else {}
        if events:
            events = self._filter(events)
            length = sum(len(event.text) for event in events if isinstance(event, Text | Reasoning))
            if self._noting.return_sources and length:
                notes["sources"] = [[length, next((step.source for step in steps_of(events)), "model")]]
            self.pending.put_nowait(EventGroup(events, notes))
        return events

    def _prefill_reports(self, progress: PassProgress) -> list[Json]:
        """The first report is of what the prompt cache gave, and the last of the whole prompt."""
        stats, prefilled = progress.stats, progress.prefilled
        if prefilled <= max(stats.cached_tokens, self._noted_tokens):
            return []
        marks = [(stats.cached_tokens, 0)] if self._noted_tokens < 0 else []
        marks.append((prefilled, round(1000 * (self._loop.time() - self.started))))
        self._noted_tokens = prefilled
        known = {"total": stats.prompt_tokens, "cache": stats.cached_tokens}
        return [known | {"processed": tokens, "time_ms": time} for tokens, time in marks]


def heartbeat_for(body: Body) -> float | None:
    if body.sse_ping_interval is None:
        return HEARTBEAT_S
    return body.sse_ping_interval if body.sse_ping_interval > 0 else None


def last_frames(reply: ReplyWriter, finish: Finish) -> list[bytes]:
    error = finish.outcome.error
    return reply.failure(ApiError.of(error)) if error else reply.closing(finish)
