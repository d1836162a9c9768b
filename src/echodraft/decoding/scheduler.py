"""The one driver of the loop. The library, the commands and the server all submit their generations here.

Its thread admits them between passes, and hands their updates on. The thread lives only while there is work, so that an
idle engine holds no OpenMP team, and survives a fork.
"""

import atexit
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from echodraft.decoding.generation import Generation, Update
from echodraft.decoding.loop import Decoder
from echodraft.errors import EchodraftError

# A stream that is this far ahead of its reader pauses. If another job then takes its slot, it waits until all is read.
UNREAD_TOKENS = 256


class Closed(EchodraftError):
    def __init__(self, message: str = "This engine is closed. Load the model again.") -> None:
        super().__init__(message)


@dataclass(eq=False)
class Job:
    generation: Generation
    deliver: Callable[[Update], None]  # called between passes; it must only put the update in a queue
    live: bool = True  # if not, everything comes in one update
    tokens_read: float = math.inf
    follows_prefill: bool = False  # whether it gets an update for each pass over its prompt too
    cancelled: bool = False  # any thread may set this

    @property
    def unread(self) -> float:
        return self.generation.stats.output_tokens - self.tokens_read


class Scheduler:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.slots = decoder.backend.slots
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.busy_s = 0.0
        self.accepting = True
        self._deadline = math.inf  # for running jobs, once no more are accepted
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._process = os.getpid()

    def submit(self, job: Job) -> None:
        if self._thread and self._process != os.getpid():
            raise EchodraftError("This process was forked while the engine was generating. Load the model again.")
        with self._lock:
            if not self.accepting:
                raise Closed
            self.waiting.append(job)
            self._wake()

    def run(self, generation: Generation, *, live: bool = True, follows_prefill: bool = False) -> Iterator[Update]:
        """Submit a generation at the first read, and wait for each update. Closing the iterator cancels it."""
        updates: SimpleQueue[Update] = SimpleQueue()
        job = Job(generation, updates.put, live, 0 if live else math.inf, follows_prefill)
        try:
            self.submit(job)
            while not (update := updates.get()).outcome:
                job.tokens_read += len(update.steps)
                self._wake()
                yield update
        except BaseException:
            job.cancelled = True
            raise
        yield update

    def load(self) -> int:
        """Count the jobs that are waiting or running, and still wanted."""
        with self._lock:
            return sum(not job.cancelled for job in (*self.waiting, *self.running))

    def drain(self, grace_s: float) -> None:
        """Refuse new and waiting jobs, and give the running ones this long to finish."""
        with self._lock:
            self.accepting = False
            self._deadline = min(self._deadline, time.monotonic() + grace_s)
            self._wake()

    def close(self, grace_s: float = math.inf) -> None:
        """Drain, and wait until the back end is free. Streams end at once, since their readers may never return."""
        if self._thread and self._process != os.getpid():
            return
        with self._lock:
            for job in self.running:
                job.cancelled |= job.live
            self.drain(grace_s)
            thread = self._thread
        if thread:
            thread.join()

    def _wake(self) -> None:
        with self._lock:
            if (self.waiting or self.running) and not self._thread:
                self._process = os.getpid()
                self._thread = threading.Thread(target=self._work, name="echodraft-scheduler", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        atexit.register(self._close_at_exit)  # or native libraries would be unloaded under a running pass
        while (jobs := self._schedule()) is not None:
            if not jobs:
                self._decoder.prompts.store_one()
                continue
            started = time.perf_counter()
            try:
                self._decoder.step([job.generation for job in jobs])
            except Exception as error:  # the pass itself failed, and with it all who were in it
                for job in jobs:
                    job.generation.error = error
            for job in jobs:
                if job.live and not job.generation.done:
                    update = job.generation.take_update()
                    if update.steps or job.follows_prefill:
                        job.deliver(update)
            self.busy_s += time.perf_counter() - started

    def _close_at_exit(self) -> None:
        self.close(0)

    def _schedule(self) -> list[Job] | None:
        """End what is done or unwanted, fill the free slots, and return the next pass's jobs, or None to stop."""
        with self._lock:
            for job in (*self.running, *self.waiting):
                self._review(job)
            for job in tuple(self.waiting):
                if job.unread <= 0 and self._make_room():
                    self._admit(job)
            jobs = [job for job in self.running if job.unread <= UNREAD_TOKENS]
            if jobs or self._decoder.prompts.store_is_due():
                return jobs
            self._thread = None
            atexit.unregister(self._close_at_exit)
            return None

    def _review(self, job: Job) -> None:
        generation = job.generation
        if generation.done:
            self._end(job, finished=not generation.error)
        elif not self.accepting and (job.cancelled or job.unread > UNREAD_TOKENS or job in self.waiting):
            generation.error = Closed()
            self._end(job, finished=False)
        elif job.cancelled or time.monotonic() > self._deadline:
            generation.finish_reason = "length"
            self._end(job, finished=False)

    def _make_room(self) -> bool:
        paused = [job for job in self.running if job.unread > UNREAD_TOKENS]
        if paused and len(self.running) == self.slots:
            self._decoder.release(paused[0].generation, finished=False)
            self.running.remove(paused[0])
            self.waiting.append(paused[0])
        return len(self.running) < self.slots

    def _admit(self, job: Job) -> None:
        self.waiting.remove(job)
        self.running.append(job)
        try:
            self._decoder.admit(job.generation)
        except Exception as error:
            job.generation.error = error
            self._end(job, finished=False)

    def _end(self, job: Job, *, finished: bool) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self._decoder.release(job.generation, finished=finished)
        job.deliver(job.generation.take_update())
