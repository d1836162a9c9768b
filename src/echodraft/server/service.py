"""Answering one generating request, in any protocol: keys, limits, the chat layer, the scheduler and pacing."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from echodraft.chat.completion import Completion, outcome_of
from echodraft.chat.events import Event
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest
from echodraft.decoding.generation import Stats
from echodraft.decoding.sampling import Sampling
from echodraft.decoding.scheduler import Closed, Scheduler
from echodraft.server.bodies import S, parse_body, read_body
from echodraft.server.errors import ApiError
from echodraft.server.exchange import Exchange
from echodraft.server.log import RequestLog
from echodraft.server.metrics import Metrics
from echodraft.server.pacing import Pace
from echodraft.server.presets import template_variables
from echodraft.server.protocols.wire import Body, Json, Reply, Speaker, encode
from echodraft.server.tenants import Tenant, Tenants

T = TypeVar("T")
_WORKERS = 4  # each more thread that runs Python makes the event loop wait longer for its turn


@dataclass(frozen=True)
class Service:
    model: str
    prompter: Prompter
    scheduler: Scheduler
    tenants: Tenants
    metrics: Metrics
    log: RequestLog
    sampling: Sampling  # the defaults
    queue_limit: int
    draft: bool = True
    pace: Pace | None = None
    reasoning: str = "auto"
    _workers: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(_WORKERS))

    def authorise(self, request: Request) -> Tenant:
        return self.tenants.find(request.headers.get("authorization", ""), request.headers.get("x-api-key", ""))

    def requests_of(self, body: Body) -> list[ChatRequest]:
        requests, template = body.requests(self.sampling), self.prompter.template
        source = template.tool_source if requests[0].tools.offered else template.source
        variables = {**template_variables(source, self.reasoning), **requests[0].variables}
        return [replace(request, draft=request.draft and self.draft, variables=variables) for request in requests]

    async def complete(self, request: Request, kind: type[Body]) -> Response:
        """Several answers are decoded together, and told one after another."""
        tenant = self.authorise(request)
        self._check_room()
        data = await read_body(request)
        body, replies, completions = await self._aside(lambda: self._prepare(data, kind, tenant))

        def ended(ending: str, stats: Stats) -> None:
            self.metrics.record(ending, stats)
            self.log.record(request.url.path, ending, stats)
            asyncio.get_running_loop().run_in_executor(None, tenant.lookup.save_if_due)

        may_note = body.stream and not self.pace
        notes = {
            "notes_progress": may_note and body.return_progress,
            "notes_timings": may_note and body.timings_per_token,
        }
        exchanges = [Exchange(completion, ended, live=body.stream, **notes) for completion in completions]
        self._check_room(len(exchanges))
        for exchange in exchanges:
            self.scheduler.submit(exchange.job)
        watcher = asyncio.create_task(_wait_for_disconnect(request))
        watcher.add_done_callback(lambda _: _cancel(exchanges))
        if body.stream:
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._frames(exchanges, replies, watcher), 200, headers, "text/event-stream")
        try:
            answers = [await self._whole(exchange) for exchange in exchanges]
        finally:
            watcher.cancel()
        wholes = (reply.whole(events) for reply, events in zip(replies, answers, strict=True))
        return await self._aside(lambda: json_response(body.gathered(list(wholes))))

    def answering(self, kind: type[S], answer: Callable[[S], Json]) -> Callable[[Request], Awaitable[Response]]:
        """Make the handler of a route that runs no model."""

        async def handle(request: Request) -> Response:
            self.authorise(request)
            data = await read_body(request)
            return await self._aside(lambda: json_response(answer(parse_body(data, kind, self.prompter.n_ctx))))

        return handle

    async def _aside(self, work: Callable[[], T]) -> T:
        return await to_thread.run_sync(work, limiter=self._workers)

    async def _frames(
        self, exchanges: list[Exchange], replies: list[Reply], watcher: asyncio.Task[None]
    ) -> AsyncIterator[bytes]:
        try:
            for exchange, reply in zip(exchanges, replies, strict=True):
                frames = self.pace.frames(exchange, reply, time.monotonic()) if self.pace else exchange.frames(reply)
                async for frame in frames:
                    yield frame
                if exchange.failed:
                    return
        finally:
            watcher.cancel()

    async def _whole(self, exchange: Exchange) -> list[Event]:
        started = time.monotonic()
        events, _ = await exchange.deliveries.get()
        if error := outcome_of(events).error:
            raise ApiError.of(error)
        if self.pace:
            await self.pace.hold(outcome_of(events).stats, started)
        return events

    def _check_room(self, answers: int = 1) -> None:
        if not self.scheduler.accepting:
            raise Closed
        if answers > (room := self.scheduler.slots + self.queue_limit):
            raise ApiError(400, f"{answers} answers are more than the server's slots and queue can hold ({room}).")
        if self.scheduler.load() + answers > room:
            self.metrics.outcomes.labels("refused").inc()
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def _prepare(self, data: bytes, kind: type[Body], tenant: Tenant) -> tuple[Body, list[Reply], list[Completion]]:
        if not self.scheduler.accepting:
            raise Closed
        body = parse_body(data, kind, self.prompter.n_ctx)
        requests, replies, completions = self.requests_of(body), [], []
        if self.pace and body.stream and requests[0].alternatives is not None:
            raise ApiError(400, "logprobs do not fit the equal-sized events of a paced stream.", "logprobs")
        for index, request in enumerate(requests):
            completions.append(completion := self.prompter.prepare(request, tenant.lookup, tenant.tag))
            prompt, last = tuple(completion.generation.tokens), index == len(requests) - 1
            replies.append(
                body.reply(Speaker(self.model, self.prompter.tokenizer, request, prompt, bool(self.pace), index, last))
            )
        return body, replies, completions


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _cancel(exchanges: list[Exchange]) -> None:
    for exchange in exchanges:
        exchange.job.cancelled = True
