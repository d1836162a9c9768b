"""One request between the event loop and the scheduler's thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from echodraft.chat.completion import Completion, steps_of
from echodraft.chat.events import Event, Finish, Tokens
from echodraft.decoding.generation import Update
from echodraft.decoding.scheduler import Job
from echodraft.drafting.lookup import Lookup
from echodraft.server.errors import ApiError
from echodraft.server.metrics import Metrics
from echodraft.server.protocols.wire import Reply


class Exchange:
    """Submit its `job`, and read `events`: a list for each update."""

    def __init__(self, completion: Completion, lookup: Lookup, metrics: Metrics, *, live: bool) -> None:
        self.events: asyncio.Queue[list[Event]] = asyncio.Queue()
        self.job = Job(completion.generation, self._deliver, live)
        self._completion, self._lookup, self._metrics = completion, lookup, metrics
        self._loop = asyncio.get_running_loop()

    async def frames(self, reply: Reply) -> AsyncIterator[bytes]:
        """Stream the events as soon as they come."""
        yield reply.opening()
        while True:
            events = await self.events.get()
            said: list[Event] = [event for event in events if not isinstance(event, Finish)]
            if not all(isinstance(event, Tokens) for event in said) or any(step.logprobs for step in steps_of(said)):
                yield reply.chunk(said)
            if events and isinstance(finish := events[-1], Finish):
                yield b"".join(last_frames(reply, finish))
                return

    def _deliver(self, update: Update) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, update)

    def _receive(self, update: Update) -> None:
        if outcome := update.outcome:
            ending = "cancelled" if self.job.cancelled else "error" if outcome.error else outcome.reason
            self._metrics.record(ending, outcome.stats)
            self._loop.run_in_executor(None, self._lookup.save_if_due)
        self.events.put_nowait(self._completion.read(update))


def last_frames(reply: Reply, finish: Finish) -> list[bytes]:
    error = finish.outcome.error
    return reply.failure(ApiError.of(error)) if error else reply.closing(finish)
