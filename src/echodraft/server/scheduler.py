"""The thread that owns the model: it admits requests between passes and hands their output to the event loop."""

import asyncio
import math
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from echodraft.decoding.completion import Completion
from echodraft.decoding.generation import Step
from echodraft.decoding.loop import Decoder
from echodraft.server.errors import ApiError
from echodraft.server.metrics import Metrics


class Update(NamedTuple):
    text: str
    steps: list[Step]
    last: bool


class Job:
    """Made on the event loop, which reads `updates`. Unless it is `live`, everything comes in one update."""

    def __init__(self, completion: Completion, live: bool) -> None:
        self.completion = completion
        self.generation = completion.generation
        self.updates: asyncio.Queue[Update] = asyncio.Queue()
        self.cancelled = False
        self._live = live
        self._loop = asyncio.get_running_loop()

    def publish(self, last: bool) -> None:
        if last or self._live:
            update = Update(*self.completion.take(), last)
            if last or update.steps:
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self.updates.put_nowait, update)


class Scheduler:
    def __init__(self, decoder: Decoder, queue_limit: int, metrics: Metrics) -> None:
        self._decoder = decoder
        self._capacity = decoder.backend.slots + queue_limit
        self._metrics = metrics
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self._deadline = math.inf  # for running requests, once the server is stopping
        self._thread = threading.Thread(target=self._work, name="echodraft-decoder", daemon=True)
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: len(self._running))
        self._thread.start()

    @property
    def accepting(self) -> bool:
        return self._deadline == math.inf and self._thread.is_alive()

    def check_room(self) -> None:
        if not self.accepting:
            raise _stopping()
        with self._changed:
            if sum(not job.cancelled for job in (*self._waiting, *self._running)) >= self._capacity:
                self._metrics.outcomes.labels("refused").inc()
                raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room()
            self._waiting.append(job)
            self._changed.notify()

    def drain(self, grace_s: float) -> None:
        """Refuse new and waiting requests, and give the running ones this long to finish."""
        with self._changed:
            self._deadline = min(self._deadline, time.monotonic() + grace_s)
            self._changed.notify()

    def stop(self) -> None:
        self.drain(0)
        self._thread.join()

    def _work(self) -> None:
        while self._admit():
            started = time.perf_counter()
            try:
                if self._running:
                    self._decoder.step()
            except Exception as error:  # the pass itself failed, and with it all who were in it
                failure = ApiError.of(RuntimeError(error))
                for job in self._running:
                    job.generation.error = failure
            for job in list(self._running):
                if job.generation.done:
                    self._end(job)
                else:
                    job.publish(last=False)
            self._metrics.busy.inc(time.perf_counter() - started)

    def _admit(self) -> bool:
        """Drop what is no longer wanted and fill the free slots. Returns False once the server has stopped."""
        with self._changed:
            stopping = self._deadline < math.inf
            while not (self._waiting or self._running or stopping):
                self._changed.wait()
                stopping = self._deadline < math.inf
            for job in (*self._waiting, *self._running):
                if stopping and job in self._waiting:
                    job.generation.error = _stopping()
                elif job.cancelled or time.monotonic() > self._deadline:
                    job.generation.finish_reason = "length"
                if job.generation.done:
                    self._end(job)
            while self._waiting and len(self._running) < self._decoder.backend.slots:
                self._running.append(self._waiting.popleft())
                self._decoder.admit(self._running[-1].generation)
            return bool(self._running) or not stopping

    def _end(self, job: Job) -> None:
        generation = job.generation
        with self._changed:
            (self._running if job in self._running else self._waiting).remove(job)
        self._decoder.release(generation)
        outcome = "cancelled" if job.cancelled else "error" if generation.error else str(generation.finish_reason)
        self._metrics.record(outcome, generation.stats)
        job.publish(last=True)
        if not generation.error and not job.cancelled:
            try:
                generation.finish_drafting()
            except Exception as error:  # the answer is out; only the lesson is lost
                ApiError.of(error)


def _stopping() -> ApiError:
    return ApiError(503, "The server is shutting down.")
