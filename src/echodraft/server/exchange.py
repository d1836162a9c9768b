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
    """Moves a request's events from its handle to the queue `pending`, with the notes that the `body` asks for.

    `ended` is called at the request's end, even if nobody reads the queue.
    """

    def __init__(self, handle: Handle, filter: EventFilter, ended: Callable[[Outcome], None], body: Body) -> None:
        self.pending: asyncio.Queue[EventGroup] = asyncio.Queue()
        self.handle = handle
        self.failed = False
        self._filter, self._ended, self._body = filter, ended, body
        self._loop = asyncio.get_running_loop()
        self.started = self._loop.time()
        # These two are known once it has ended.
        self.stats = Stats()
        self.plain_end = math.inf  # when that would have been, had nothing been drafted
        self._reported_tokens = -1  # of the prompt, in the last report of progress
        self._following = asyncio.create_task(self._follow())

    async def frames(self, reply: ReplyWriter, heartbeat_s: float | None) -> AsyncIterator[bytes]:
        """Stream the events as soon as they come, and an empty one after each silence of `heartbeat_s`."""
        yield reply.opening()
        last_sent = self._loop.time()
        while True:
            events, notes = EventGroup([], {})
            with suppress(asyncio.TimeoutError):
                events, notes = await asyncio.wait_for(self.pending.get(), heartbeat_s)
            output: list[Event] = [event for event in events if not isinstance(event, Finish)]
            has_news = any(reply.shows_tokens or not isinstance(event, Tokens) for event in output)
            heartbeat_is_due = heartbeat_s is not None and self._loop.time() - last_sent >= heartbeat_s
            if has_news or notes or heartbeat_is_due:
                yield reply.chunk(output, **notes)
                last_sent = self._loop.time()
            if events and isinstance(events[-1], Finish):
                yield b"".join(last_frames(reply, events[-1]))
                return

    async def _follow(self) -> None:
        try:
            async for events in self.handle:
                delivered = self._deliver(events)
            outcome = outcome_of(delivered)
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
        if events and isinstance(events[0], PassProgress):
            progress, events = events[0], events[1:]
            if self._body.return_progress:
                for report in self._prefill_reports(progress):
                    self.pending.put_nowait(EventGroup([], {"prompt_progress": report}))
            if self._body.timings_per_token and steps_of(events):
                notes["timings"] = timings(progress.stats)
        if events:
            events = self._filter(events)
            length = sum(len(event.text) for event in events if isinstance(event, Text | Reasoning))
            if self._body.return_sources and length:
                steps = steps_of(events)
                notes["sources"] = [[length, steps[0].source if steps else "model"]]
            self.pending.put_nowait(EventGroup(events, notes))
        return events

    def _prefill_reports(self, progress: PassProgress) -> list[Json]:
        """The first report is of what the prompt cache gave, and the last of the whole prompt."""
        stats, prefilled = progress.stats, progress.prefilled
        if prefilled <= max(stats.cached_tokens, self._reported_tokens):
            return []
        marks = [(stats.cached_tokens, 0)] if self._reported_tokens < 0 else []
        marks.append((prefilled, round(1000 * (self._loop.time() - self.started))))
        self._reported_tokens = prefilled
        known = {"total": stats.prompt_tokens, "cache": stats.cached_tokens}
        return [known | {"processed": tokens, "time_ms": time} for tokens, time in marks]


def heartbeat_for(body: Body) -> float | None:
    if body.sse_ping_interval is None:
        return HEARTBEAT_S
    return body.sse_ping_interval if body.sse_ping_interval > 0 else None


def last_frames(reply: ReplyWriter, finish: Finish) -> list[bytes]:
    error = finish.outcome.error
    return reply.failure(ApiError.of(error)) if error else reply.closing(finish)
