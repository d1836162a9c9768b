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
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest
from echodraft.decoding.generation import Stats
from echodraft.decoding.sampling import Sampling
from echodraft.decoding.scheduler import Closed, Job, Scheduler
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

    def request_of(self, body: Body) -> ChatRequest:
        request, template = body.request(self.sampling), self.prompter.template
        source = template.tool_source if request.tools.offered else template.source
        variables = {**template_variables(source, self.reasoning), **request.variables}
        return replace(request, draft=request.draft and self.draft, variables=variables)

    async def complete(self, request: Request, kind: type[Body]) -> Response:
        tenant = self.authorise(request)
        self._check_room()
        data = await read_body(request)
        body, reply, completion = await self._aside(lambda: self._prepare(data, kind, tenant))

        def ended(ending: str, stats: Stats) -> None:
            self.metrics.record(ending, stats)
            self.log.record(request.url.path, ending, stats)
            asyncio.get_running_loop().run_in_executor(None, tenant.lookup.save_if_due)

        exchange, started = Exchange(completion, ended, live=body.stream), time.monotonic()
        self._check_room()
        self.scheduler.submit(exchange.job)
        watcher = asyncio.create_task(_cancel_on_disconnect(request, exchange.job))
        if body.stream:
            frames = self.pace.frames(exchange, reply, started) if self.pace else exchange.frames(reply)
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(_watched(frames, exchange.job, watcher), 200, headers, "text/event-stream")
        try:
            events = await exchange.events.get()
        finally:
            watcher.cancel()
        if error := outcome_of(events).error:
            raise ApiError.of(error)
        if self.pace:
            await self.pace.hold(outcome_of(events).stats, started)
        return await self._aside(lambda: json_response(reply.whole(events)))

    def answering(self, kind: type[S], answer: Callable[[S], Json]) -> Callable[[Request], Awaitable[Response]]:
        """Make the handler of a route that runs no model."""

        async def handle(request: Request) -> Response:
            self.authorise(request)
            data = await read_body(request)
            return await self._aside(lambda: json_response(answer(parse_body(data, kind, self.prompter.n_ctx))))

        return handle

    async def _aside(self, work: Callable[[], T]) -> T:
        return await to_thread.run_sync(work, limiter=self._workers)

    def _check_room(self) -> None:
        if not self.scheduler.accepting:
            raise Closed
        if self.scheduler.load() >= self.scheduler.slots + self.queue_limit:
            self.metrics.outcomes.labels("refused").inc()
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def _prepare(self, data: bytes, kind: type[Body], tenant: Tenant) -> tuple[Body, Reply, Completion]:
        if not self.scheduler.accepting:
            raise Closed
        body = parse_body(data, kind, self.prompter.n_ctx)
        request = self.request_of(body)
        if self.pace and body.stream and request.alternatives is not None:
            raise ApiError(400, "logprobs do not fit the equal-sized events of a paced stream.", "logprobs")
        completion = self.prompter.prepare(request, tenant.lookup, tenant.tag)
        speaker = Speaker(
            self.model, self.prompter.tokenizer, request, tuple(completion.generation.tokens), bool(self.pace)
        )
        return body, body.reply(speaker), completion


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


async def _cancel_on_disconnect(request: Request, job: Job) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancelled = True


async def _watched(frames: AsyncIterator[bytes], job: Job, watcher: asyncio.Task[None]) -> AsyncIterator[bytes]:
    try:
        async for frame in frames:
            yield frame
    finally:
        job.cancelled = True
        watcher.cancel()
