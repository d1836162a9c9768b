"""Answering one generating request, in any protocol: keys, limits, the queue and pacing."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from echodraft.chat.completion import outcome_of
from echodraft.chat.events import Event
from echodraft.decoding.generation import Outcome
from echodraft.engine.handle import Delivery
from echodraft.engine.runtime import Tenant
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import S, parse_body
from echodraft.protocols.responder import Answer, Responder, whole_response
from echodraft.protocols.wire import Body, Json, encode
from echodraft.server.exchange import Exchange, heartbeat_for
from echodraft.server.metrics import Metrics
from echodraft.server.pacing import Pace
from echodraft.server.peers import is_remote
from echodraft.server.request_log import RequestLog
from echodraft.server.tenants import Tenants
from echodraft.server.uploads import Uploads
from echodraft.util.errors import Closed

T = TypeVar("T")
_WORKERS = 4  # each more thread that runs Python makes the event loop wait longer for its turn
_UNCHANGED = {"Cache-Control": "no-store, no-transform"}  # a proxy that compressed a response would undo its padding


@dataclass(frozen=True)
class Service:
    responder: Responder
    tenants: Tenants
    metrics: Metrics
    log: RequestLog
    pace: Pace | None = None  # for every response
    uploads: Uploads = field(default_factory=Uploads)
    _workers: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(_WORKERS))

    def authorise(self, request: Request) -> Tenant:
        return self.tenants.find(request.headers.get("authorization", ""), request.headers.get("x-api-key", ""))

    async def complete(self, request: Request, kind: type[Body]) -> Response:
        """Several answers are decoded together, and sent one after another."""
        tenant = self.authorise(request)
        self._check_room()
        body, answers = await self._with_body(request, lambda data: self._prepare(data, kind, tenant))

        def ended(outcome: Outcome) -> None:
            ending = _ending_of(outcome)
            self.metrics.record(ending, outcome.stats)
            self.log.answered(request, ending, outcome.stats)

        pace = self._pace_for(request)
        # Only a stream has notes, and under --pace they would show how drafting went.
        notes = body if body.stream and not self.pace else Body()
        wants_progress = notes.return_progress or notes.timings_per_token
        self._check_room(len(answers))
        exchanges = []
        for answer in answers:
            # A paced stream spreads the tokens of a pass over its frames.
            by_token = notes.return_sources or bool(body.stream and pace and answer.reply.shows_tokens)
            delivery = Delivery(stream=body.stream, pauses=False, progress=wants_progress, by_token=by_token)
            handle = self.responder.runtime.submit(answer.completion, delivery=delivery)
            exchanges.append(Exchange(handle, answer.filter, ended, notes))
        watcher = asyncio.create_task(_wait_for_disconnect(request))
        watcher.add_done_callback(lambda _: _cancel(exchanges))
        if body.stream:
            frames = _frames(exchanges, answers, pace, watcher, heartbeat_for(body))
            return StreamingResponse(frames, 200, _UNCHANGED | {"X-Accel-Buffering": "no"}, "text/event-stream")
        try:
            events = [await _whole(exchange, pace, watcher) for exchange in exchanges]
            data = await self._on_worker(lambda: encode(whole_response(body, answers, events)))
            if pace:
                data = await pace.whole(data, exchanges, answers, watcher)
        finally:
            watcher.cancel()
        return Response(data, 200, _UNCHANGED if pace else None, "application/json")

    def answering(self, kind: type[S], answer: Callable[[S], Json]) -> Callable[[Request], Awaitable[Response]]:
        """Make the handler of a route that runs no model."""

        async def handle(request: Request) -> Response:
            self.authorise(request)
            n_ctx = self.responder.runtime.info.n_ctx
            return await self._with_body(request, lambda data: json_response(answer(parse_body(data, kind, n_ctx))))

        return handle

    async def _on_worker(self, work: Callable[[], T]) -> T:
        return await to_thread.run_sync(work, limiter=self._workers)

    async def _with_body(self, request: Request, work: Callable[[bytes], T]) -> T:
        async with self.uploads.body_of(request) as data:
            return await self._on_worker(lambda: work(data))

    def _pace_for(self, request: Request) -> Pace | None:
        pace = self.pace
        if self.responder.config.pace is None and not pace and is_remote(request):
            pace = Pace(hides_drafting=False)
        scheduler = self.responder.runtime.scheduler
        return pace and replace(pace, is_stopping=lambda: not scheduler.accepting)

    def _check_room(self, answers: int = 1) -> None:
        scheduler = self.responder.runtime.scheduler
        if not scheduler.accepting:
            raise Closed
        room = scheduler.slots + self.responder.config.queue
        if answers > room:
            raise ApiError(400, f"{answers} answers are more than the server's slots and queue can hold ({room}).")
        if scheduler.load() + answers > room:
            self.metrics.outcomes.labels("refused").inc()
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def _prepare(self, data: bytes, kind: type[Body], tenant: Tenant) -> tuple[Body, list[Answer]]:
        if not self.responder.runtime.scheduler.accepting:
            raise Closed
        body = parse_body(data, kind, self.responder.runtime.info.n_ctx)
        answers = self.responder.prepare(body, tenant)
        if self.pace and body.stream and answers[0].request.top_logprobs is not None:
            raise ApiError(400, "logprobs cannot be streamed under --pace.", "logprobs")
        return body, answers


def _ending_of(outcome: Outcome) -> str:
    if outcome.cancelled:
        return "cancelled"
    return "error" if outcome.error else outcome.reason


async def _whole(exchange: Exchange, pace: Pace | None, watcher: asyncio.Task[None]) -> list[Event]:
    events, _ = await exchange.pending.get()
    if error := outcome_of(events).error:
        if pace:
            await pace.hold([exchange], watcher)
        raise ApiError.of(error)
    return events


async def _frames(
    exchanges: list[Exchange],
    answers: list[Answer],
    pace: Pace | None,
    watcher: asyncio.Task[None],
    heartbeat_s: float | None,
) -> AsyncIterator[bytes]:
    try:
        for exchange, answer in zip(exchanges, answers, strict=True):
            reply = answer.reply
            if pace:
                frames = pace.frames(exchange, reply, answer.request.top_logprobs)
            else:
                frames = exchange.frames(reply, heartbeat_s)
            try:
                async for frame in frames:
                    yield frame
                    if watcher.done():
                        return
            except Exception as error:  # the status has been sent, so only the stream can tell of this
                yield b"".join(reply.failure(ApiError.of(error)))
                return
            if exchange.failed:
                return
    finally:
        watcher.cancel()


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _cancel(exchanges: list[Exchange]) -> None:
    for exchange in exchanges:
        exchange.handle.cancel()
