"""One request between the event loop and the scheduler's thread."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from echodraft.chat.completion import Completion, outcome_of
from echodraft.chat.events import Event, Finish, Tokens
from echodraft.decoding.generation import Outcome, Stats, Update
from echodraft.decoding.scheduler import Job
from echodraft.server.errors import ApiError
from echodraft.server.protocols.filters import EventFilter
from echodraft.server.protocols.wire import Json, Reply, timings

HEARTBEAT_S = 3.0  # clients and proxies give up on a stream that is silent, as it is while a long prompt is read


class Delivery(NamedTuple):
    events: list[Event]
    notes: dict[str, Json]  # on how the work goes, under llama-server's names


class Exchange:
    """Submit its `job`, and read its `deliveries`. `ended` hears of its end even if nobody reads."""

    def __init__(
        self,
        completion: Completion,
        event_filter: EventFilter,
        ended: Callable[[str, Stats], None],
        *,
        live: bool,
        by_token: bool = False,
        notes_progress: bool = False,
        notes_timings: bool = False,
    ) -> None:
        self.deliveries: asyncio.Queue[Delivery] = asyncio.Queue()
        self.job = Job(completion.generation, self._deliver, live, follows_prefill=notes_progress)
        self.failed = False
        self._completion, self._ended, self._notes_timings = completion, ended, notes_timings
        self._filter = event_filter
        self._by_token = by_token  # whether each token is a delivery, so that a pass can be spread over frames
        self._reading_error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._noted_tokens = -1  # of the prompt

    async def frames(self, reply: Reply) -> AsyncIterator[bytes]:
        """Stream the events as soon as they come."""
        yield reply.opening()
        spoke = self._loop.time()
        while True:
            events, notes = Delivery([], {})
            with suppress(asyncio.TimeoutError):
                events, notes = await asyncio.wait_for(self.deliveries.get(), HEARTBEAT_S)
            said: list[Event] = [event for event in events if not isinstance(event, Finish)]
            tells = any(reply.shows_tokens or not isinstance(event, Tokens) for event in said)
            if tells or notes or self._loop.time() - spoke >= HEARTBEAT_S:
                yield reply.chunk(said, **notes)
                spoke = self._loop.time()
            if events and isinstance(finish := events[-1], Finish):
                yield b"".join(last_frames(reply, finish))
                return

    def _deliver(self, update: Update) -> None:
        """This runs on the scheduler's thread, which alone may look at the generation."""
        generation = self.job.generation
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, update, replace(generation.stats), generation.prompt_read)

    def _progress(self, stats: Stats, read: int) -> list[Json]:
        """The first report is of what the prompt cache gave, and the last of the whole prompt."""
        if read <= max(stats.cached_tokens, self._noted_tokens):
            return []
        marks = [(stats.cached_tokens, 0)] * (self._noted_tokens < 0)
        marks.append((read, round(1000 * (self._loop.time() - self._started))))
        self._noted_tokens = read
        known = {"total": stats.prompt_tokens, "cache": stats.cached_tokens}
        return [known | {"processed": tokens, "time_ms": time} for tokens, time in marks]

    def _receive(self, update: Update, stats: Stats, prompt_read: int) -> None:
        """If the answer cannot be read, its job is cancelled, and then ends with that error."""
        outcome, cancelled = update.outcome, self.job.cancelled and not self._reading_error
        if not self._reading_error:
            try:
                outcome = self._read(update, stats, prompt_read)
            except Exception as error:
                self._reading_error, self.job.cancelled = error, True
        if outcome and self._reading_error:
            outcome = outcome._replace(error=self._reading_error)
            self.deliveries.put_nowait(Delivery([Finish(outcome)], {}))
        if outcome:
            self.failed = outcome.error is not None
            self._ended("cancelled" if cancelled else "error" if self.failed else outcome.reason, outcome.stats)

    def _read(self, update: Update, stats: Stats, prompt_read: int) -> Outcome | None:
        """Deliver an update's events. Returns the outcome as the client is told it, if there is one yet."""
        for report in self._progress(stats, prompt_read) if self.job.follows_prefill else ():
            self.deliveries.put_nowait(Delivery([], {"prompt_progress": report}))
        if not update.steps and not update.outcome:
            return None
        notes = {"timings": timings(stats)} if self._notes_timings and update.steps else {}
        alone = update.steps[:-1] if self._by_token else []
        for part in (*(Update([step], None) for step in alone), update._replace(steps=update.steps[len(alone) :])):
            events = self._filter(self._completion.read(part))
            self.deliveries.put_nowait(Delivery(events, notes))
        return outcome_of(events) if update.outcome else None


def last_frames(reply: Reply, finish: Finish) -> list[bytes]:
    error = finish.outcome.error
    return reply.failure(ApiError.of(error)) if error else reply.closing(finish)
