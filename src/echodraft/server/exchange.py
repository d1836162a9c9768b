"""One request between the event loop and the scheduler's thread."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from echodraft.chat.completion import Completion
from echodraft.chat.events import Event, Finish, Tokens
from echodraft.decoding.generation import Stats, Update
from echodraft.decoding.scheduler import Job
from echodraft.server.errors import ApiError
from echodraft.server.protocols.wire import Reply

HEARTBEAT_S = 3.0  # clients and proxies give up on a stream that is silent, as it is while a long prompt is read


class Exchange:
    """Submit its `job`, and read `events`: a list for each update. `ended` hears of its end even if nobody reads."""

    def __init__(self, completion: Completion, ended: Callable[[str, Stats], None], *, live: bool) -> None:
        self.events: asyncio.Queue[list[Event]] = asyncio.Queue()
        self.job = Job(completion.generation, self._deliver, live)
        self._completion, self._ended = completion, ended
        self._loop = asyncio.get_running_loop()

    async def frames(self, reply: Reply) -> AsyncIterator[bytes]:
        """Stream the events as soon as they come."""
        yield reply.opening()
        spoke = self._loop.time()
        while True:
            events: list[Event] = []
            with suppress(asyncio.TimeoutError):
                events = await asyncio.wait_for(self.events.get(), HEARTBEAT_S)
            said: list[Event] = [event for event in events if not isinstance(event, Finish)]
            tells = any(reply.shows_tokens or not isinstance(event, Tokens) for event in said)
            if tells or self._loop.time() - spoke >= HEARTBEAT_S:
                yield reply.chunk(said)
                spoke = self._loop.time()
            if events and isinstance(finish := events[-1], Finish):
                yield b"".join(last_frames(reply, finish))
                return

    def _deliver(self, update: Update) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, update)

    def _receive(self, update: Update) -> None:
        if outcome := update.outcome:
            ending = "cancelled" if self.job.cancelled else "error" if outcome.error else outcome.reason
            self._ended(ending, outcome.stats)
        self.events.put_nowait(self._completion.read(update))


def last_frames(reply: Reply, finish: Finish) -> list[bytes]:
    error = finish.outcome.error
    return reply.failure(ApiError.of(error)) if error else reply.closing(finish)
