"""The one driver of the loop. The library, the commands and the server all submit their generations here.

Its thread admits them between passes, and hands their updates on. The thread lives only while there is work, so that an
idle engine holds no OpenMP team, and survives a fork. A timer starts it again when the prompt cache has work to do.
"""

import _thread
import atexit
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from weakref import WeakSet

from echodraft.backends.base import PassFailed
from echodraft.decoding.generation import Generation, Update
from echodraft.decoding.housekeeping import Housekeeper
from echodraft.decoding.loop import Decoder
from echodraft.decoding.saved_time import SavedTime
from echodraft.util.errors import Closed, EchodraftError
from echodraft.util.progress import warn_once

# A stream that is this far ahead of its reader pauses. If another job then takes its slot, it waits until all is read.
UNREAD_TOKENS = 256
_HOUSEKEEPING_RETRY_S = 60.0  # after the prompt cache has raised an exception


@dataclass(eq=False)
class Job:
    generation: Generation
    deliver: Callable[[Update], None]  # called between passes; it must only put the update in a queue
    live: bool = True  # if not, everything comes in one update
    tokens_read: float = math.inf
    follows_prefill: bool = False  # whether it gets an update for each pass over its prompt too
    cancelled: bool = False  # any thread may set this, by `Scheduler.cancel`

    def __post_init__(self) -> None:
        self.saved = SavedTime(self.generation)

    @property
    def unread(self) -> float:
        return self.generation.stats.output_tokens - self.tokens_read


class Scheduler:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.housekeeper = Housekeeper(decoder)
        self.slots = decoder.backend.slots
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.busy_s = 0.0
        self.accepting = True
        # Held for each pass. Threads of two models that spin on the same cores would slow both many times over.
        self.turn: AbstractContextManager[None] = nullcontext()
        self.failure: str | None = None  # why the back end can run no pass, until one runs again
        self._deadline = math.inf  # for running jobs, once no more are accepted
        self._lock = threading.Condition()  # notified when a job arrives, and when the thread ends
        self._thread: threading.Thread | None = None
        self._housekeeping_timer: threading.Timer | None = None
        self._housekeeping_retry_at = -math.inf
        self._process = os.getpid()
        with _forking:
            _schedulers.add(self)
        # What is registered last runs first, and so before the back end is freed.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def submit(self, job: Job) -> None:
        if self._thread and self._process != os.getpid():
            raise EchodraftError("This process was forked while the engine was generating. Load the model again.")
        with self._lock:
            if not self.accepting:
                raise Closed
            self.waiting.append(job)
            self._wake()
            self._lock.notify_all()

    def note_read(self, job: Job, tokens: int) -> None:
        """A job that paused for its reader goes on."""
        job.tokens_read += tokens
        self._wake()

    def cancel(self, job: Job) -> None:
        """End a job before the next pass. Any thread may call this, and so may a finaliser."""
        was_wanted = not job.cancelled
        job.cancelled = True
        may_be_paused = job.unread > 0 and not job.generation.done
        if was_wanted and may_be_paused and not sys.is_finalizing():
            # Our thread has ended if every job is paused. A finaliser may run while its thread holds any lock, ours or
            # one of `threading`, so the waking is left to a bare thread, which takes no lock to start.
            with suppress(RuntimeError):  # Python is exiting, or has no thread to spare; the next job wakes it
                _thread.start_new_thread(self._wake, ())

    def start_idle_work(self) -> None:
        """Let the prompt cache use the back end before the first job, to prefill old prompt files again."""
        self._wake(for_housekeeping=True)

    def load(self) -> int:
        """Count the jobs that are waiting or running, and still wanted."""
        with self._lock:
            return len([job for job in (*self.waiting, *self.running) if not job.cancelled])

    def drain(self, grace_s: float) -> None:
        """Refuse new and waiting jobs, and give the running ones this long to finish. Any that do not will fail."""
        with self._lock:
            self.accepting = False
            self._cancel_housekeeping_timer()
            self._deadline = min(self._deadline, time.monotonic() + grace_s)
            self._wake()

    def close(self, grace_s: float = math.inf) -> None:
        """Drain, and wait until the back end is free. Streams end at once, since their readers may never return."""
        if self._thread and self._process != os.getpid():
            return
        with self._lock:
            for job in self.running:
                if job.live:
                    job.cancelled = True
            self.drain(grace_s)
            thread = self._thread
        if thread:
            thread.join()

    def _wake(self, *, for_housekeeping: bool = False) -> None:
        with self._lock:
            if (self.waiting or self.running or (for_housekeeping and self.accepting)) and not self._thread:
                self._cancel_housekeeping_timer()
                self._process = os.getpid()
                self._thread = threading.Thread(target=self._work, name="echodraft-scheduler", daemon=True)
                self._thread.start()

    def _cancel_housekeeping_timer(self) -> None:
        if self._housekeeping_timer and self._process == os.getpid():  # a forked child has no such thread
            self._housekeeping_timer.cancel()
        self._housekeeping_timer = None

    def _work(self) -> None:
        while (jobs := self._schedule()) is not None:
            with self.turn:
                if jobs:
                    self._run_pass(jobs)
                else:
                    with self._housekeeping():
                        self.housekeeper.work()

    def _run_pass(self, jobs: list[Job]) -> None:
        started = time.perf_counter()
        decoding = [job for job in jobs if job.generation.stats.output_tokens]
        drafted_before = _drafted(decoding)
        with _failing(*jobs):
            self._decoder.step([job.generation for job in jobs])
            self._note_time(decoding, _drafted(decoding) - drafted_before, time.perf_counter() - started)
        self._check_backend(jobs)
        self.housekeeper.note_request()
        for job in jobs:
            if job.live and not job.generation.done:
                update = job.generation.take_update()
                if update.steps or job.follows_prefill:
                    with _failing(job):
                        job.deliver(update)
        self.busy_s += time.perf_counter() - started

    def _check_backend(self, jobs: list[Job]) -> None:
        error = jobs[0].generation.error
        with _failing(*jobs):
            is_broken = isinstance(error, PassFailed) and not self._decoder.can_run()
            self.failure = str(error) if is_broken else None

    def _note_time(self, decoding: list[Job], drafted: int, seconds: float) -> None:
        slowdown = 1.0
        if drafted:
            costs, rows = self._decoder.planner.costs, len(decoding)
            context = sum(len(job.generation.tokens) for job in decoding) // rows
            slowdown = costs.seconds(rows + drafted, context) / costs.seconds(rows, context)
        for job in decoding:
            job.saved.note_pass(seconds, slowdown)

    @contextmanager
    def _housekeeping(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # if this thread died, every later job would wait for ever
            self._housekeeping_retry_at = time.monotonic() + _HOUSEKEEPING_RETRY_S
            warn_once(f"A prompt could not be saved: {type(error).__name__}.")

    def _seconds_until_housekeeping(self) -> float | None:
        pause_s = self._housekeeping_retry_at - time.monotonic()
        if pause_s > 0:
            return pause_s
        with self._housekeeping():
            return self.housekeeper.seconds_until_work()
        return _HOUSEKEEPING_RETRY_S

    def _schedule(self) -> list[Job] | None:
        """End what is done or unwanted, fill the free slots, and return the next pass's jobs, or None to stop."""
        with self._lock:
            for job in (*self.running, *self.waiting):
                self._review(job)
            for job in tuple(self.waiting):
                if job.unread <= 0 and self._make_room():
                    self._admit(job)
            jobs = [job for job in self.running if job.unread <= UNREAD_TOKENS]
            # A pass has one scale for each adapter, so a job that wants others waits until it is the oldest.
            jobs = [job for job in jobs if job.generation.adapter_scales == jobs[0].generation.adapter_scales]
            idle_s = self._seconds_until_housekeeping() if self.accepting and not jobs else None
            if jobs or idle_s == 0:
                return jobs
            if idle_s is not None:
                self._housekeeping_timer = threading.Timer(idle_s, self.start_idle_work)
                self._housekeeping_timer.daemon = True
                self._housekeeping_timer.start()
            self._thread = None
            self._lock.notify_all()
            return None

    def _review(self, job: Job) -> None:
        generation = job.generation
        if generation.done:
            self._end(job, finished=not generation.error)
        elif not self.accepting and not self._may_finish(job):
            generation.error = Closed()
            self._end(job, finished=False)
        elif job.cancelled:
            generation.finish_reason = "length"
            self._end(job, finished=False)

    def _may_finish(self, job: Job) -> bool:
        """Tell whether a job goes on while the scheduler drains."""
        is_decoding = job in self.running and job.unread <= UNREAD_TOKENS
        return is_decoding and not job.cancelled and time.monotonic() <= self._deadline

    def _make_room(self) -> bool:
        paused = [job for job in self.running if job.unread > UNREAD_TOKENS]
        if paused and len(self.running) == self.slots:
            with _failing(paused[0]):
                self._decoder.release(paused[0].generation, finished=False)
            self.running.remove(paused[0])
            self.waiting.append(paused[0])
        return len(self.running) < self.slots

    def _admit(self, job: Job) -> None:
        self.waiting.remove(job)
        self.running.append(job)
        with _failing(job):
            self._decoder.admit(job.generation)
        if job.generation.error:
            self._end(job, finished=False)

    def _end(self, job: Job, *, finished: bool) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        with _failing(job):
            self._decoder.release(job.generation, finished=finished)
        with _failing(job):
            job.deliver(job.generation.take_update(cancelled=job.cancelled))

    def _hold_for_fork(self) -> None:
        """A caller has its answer a moment before the thread ends, so a thread with no jobs left is waited for."""
        self._lock.acquire()
        if self._process == os.getpid():
            self._lock.wait_for(lambda: self._thread in (None, threading.current_thread()) or self.load())
            if self._decoder.prompts.files:  # a lock that the writer's thread held would stay locked in the child
                self._decoder.prompts.files.wait()


def _drafted(jobs: list[Job]) -> int:
    return sum(job.generation.stats.drafted for job in jobs)


@contextmanager
def _failing(*jobs: Job) -> Iterator[None]:
    """Make any exception the error of these jobs, so that the scheduler's thread lives on."""
    try:
        yield
    except BaseException as error:  # a panic in a Rust library is not an Exception
        for job in jobs:
            job.generation.error = error if isinstance(error, Exception) else RuntimeError(repr(error))


_schedulers: WeakSet[Scheduler] = WeakSet()
_held_for_fork: list[Scheduler] = []
_forking = threading.RLock()  # guards both


def _close_all() -> None:
    """At exit, or native libraries would be unloaded under a running pass, and a timer could start a save."""
    for scheduler in list(_schedulers):
        scheduler.close(0)


def _before_fork() -> None:
    _forking.acquire()
    for scheduler in list(_schedulers):
        _held_for_fork.append(scheduler)
        scheduler._hold_for_fork()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
