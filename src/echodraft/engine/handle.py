"""A request that has been submitted. The library, the commands and the server all hold theirs by one of these."""

import asyncio
import math
from collections.abc import AsyncIterator, Generator, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from echodraft.chat.completion import Completion
from echodraft.chat.events import Event, PassProgress
from echodraft.decoding.generation import Outcome, Update
from echodraft.decoding.scheduler import Job, Scheduler

T = TypeVar("T")


class Delivery(NamedTuple):
    """How the events of a request come. By default they all come together, at its end."""

    stream: bool = False  # after each pass
    pauses: bool = True  # whether a stream waits for a reader that falls far behind
    progress: bool = False  # whether each pass, prefill included, begins with a `PassProgress`
    by_token: bool = False  # whether the tokens of a pass come one by one


class _Link(NamedTuple):
    update: Update
    next: "Future[_Link]"


class _Updates:
    """A chain of futures, which threads and coroutines can both wait on. Links that have been read are freed."""

    def __init__(self) -> None:
        self.last: Future[_Link] = _running()
        self.ended: Future[Outcome] = _running()

    def put(self, update: Update) -> None:
        filled, self.last = self.last, _running()
        filled.set_result(_Link(update, self.last))
        if update.outcome:
            self.ended.set_result(update.outcome)


class Handle:
    """Iterate it, with `for` or `async for`, to get lists of events. Or get them all, by `result()` or `await`.

    A request that fails raises there. It is cancelled by `cancel`, by leaving the loop, and by dropping the handle.
    """

    def __init__(self, scheduler: Scheduler, completion: Completion, delivery: Delivery) -> None:
        self._scheduler, self._completion, self._delivery = scheduler, completion, delivery
        updates = _Updates()
        self._next: Future[_Link] | None = updates.last
        self.ended = updates.ended
        # The scheduler pauses a job that is far ahead of its reader, so one that must not pause counts as all read.
        tokens_read = 0 if delivery.stream and delivery.pauses else math.inf
        self._job = Job(completion.generation, updates.put, delivery.stream, tokens_read, delivery.progress)
        scheduler.submit(self._job)

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            while self._next:
                groups = self._read(self._next.result())
                if not self._next:
                    self._completion.lookup.save_if_due()
                yield from groups
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        try:
            while self._next:
                groups = self._read(await asyncio.wrap_future(self._next))
                if not self._next:
                    asyncio.get_running_loop().run_in_executor(None, self._completion.lookup.save_if_due)
                for events in groups:
                    yield events
        finally:
            self.cancel()

    def result(self) -> list[Event]:
        return [event for events in self for event in events]

    def __await__(self) -> Generator[Any, None, list[Event]]:
        async def gather() -> list[Event]:
            return [event async for events in self for event in events]

        return gather().__await__()

    def cancel(self) -> None:
        """Free its slot before the next pass, or at once if it is paused. Any thread may call this."""
        self._scheduler.cancel(self._job)

    __del__ = cancel

    @property
    def saved_s(self) -> float:
        """Once it has ended: about how much sooner that was than with plain decoding."""
        return self._job.saved.seconds

    def _read(self, link: _Link) -> list[list[Event]]:
        steps, outcome, stats, prefilled = link.update
        self._next = None if outcome else link.next
        if outcome and outcome.error:
            raise outcome.error
        if not outcome and self._delivery.pauses:
            self._scheduler.note_read(self._job, len(steps))
        progress = [PassProgress(prefilled, stats)] if self._delivery.progress else []
        groups: list[list[Event]] = []
        if self._delivery.by_token:
            for step in steps[:-1]:
                groups.append([*progress, *self._completion.read([step], None)])
            steps = steps[-1:]
        groups.append([*progress, *self._completion.read(steps, outcome)])
        return groups


def _running() -> "Future[T]":
    """Such a future cannot be cancelled, so a coroutine that stops waiting takes nothing from the others."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future
