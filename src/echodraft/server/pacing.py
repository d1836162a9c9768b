"""Sending a response so that its timing and sizes say as little as possible about how well drafting went."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

from echodraft.decoding.generation import Generation
from echodraft.server.errors import ApiError
from echodraft.server.replies import DONE, Delta, Json, Reply, encode, event
from echodraft.server.scheduler import Job

TICK_S = 0.05
BOUNDARY_TICKS = 10  # a response ends only after a multiple of this many
_TEXT_BYTES = 128  # of JSON in one event
_SPARE_BYTES = 384  # in one event, for that text or else a tool call's name or the usage


@dataclass(frozen=True)
class Pace:
    rate: float | None = None  # tokens a second; no response ends sooner than its length would take at this rate

    def last_tick(self, generation: Generation, now_tick: int) -> int:
        stats = generation.stats
        earliest = (stats.first_token_s + stats.output_tokens / self.rate) / TICK_S if self.rate else 0
        return BOUNDARY_TICKS * math.ceil(max(earliest, now_tick) / BOUNDARY_TICKS)

    async def hold(self, generation: Generation, started: float) -> None:
        """Delay a response that is not streamed until a stream would have ended."""
        await _until(started, self.last_tick(generation, math.ceil((time.monotonic() - started) / TICK_S)))

    async def events(self, job: Job, reply: Reply, started: float) -> AsyncIterator[bytes]:
        """Send one event of one size every tick, whether or not there is anything to say."""
        size = len(event(reply.opening())) + _SPARE_BYTES
        text, calls, finished = "", deque[Json](), False
        yield _padded(reply.opening(), size)
        tick = 1
        while not job.cancelled and (not finished or text or calls or tick < self.last_tick(job.generation, tick)):
            await _until(started, tick)
            while not job.updates.empty():
                update = job.updates.get_nowait()
                delta, finished = reply.read(update), update.last
                text += delta.text
                calls += [part for call in delta.calls for part in _call_parts(call)]
            sent = _fitting(text)
            text = text[len(sent) :]
            yield _padded(reply.chunk(Delta(sent, calls=[calls.popleft()] if calls and not sent else [])), size)
            tick += 1
        error = job.generation.error
        for offset, chunk in enumerate([ApiError.of(error).body()] if error else reply.closing()):
            await _until(started, tick + offset)
            yield _padded(chunk, size)
        await _until(started, tick + offset + 1)
        yield b":" + b" " * (size - len(DONE) - 2) + b"\n" + DONE  # a comment line, which clients skip


async def _until(started: float, tick: int) -> None:
    await asyncio.sleep(started + tick * TICK_S - time.monotonic())


def _padded(chunk: Json, size: int) -> bytes:
    """Pad with white space after the JSON, which every parser ignores."""
    return event(chunk)[:-2].ljust(size - 2) + b"\n\n"


def _fitting(text: str) -> str:
    text = text[:_TEXT_BYTES]
    while len(encode(text)) > _TEXT_BYTES:
        text = text[: len(text) * 3 // 4]
    return text


def _call_parts(call: Json) -> list[Json]:
    arguments = call["function"]["arguments"]
    parts = [call | {"function": call["function"] | {"arguments": ""}}]
    while part := _fitting(arguments):
        parts.append({"index": call["index"], "function": {"arguments": part}})
        arguments = arguments[len(part) :]
    return parts
