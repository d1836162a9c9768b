"""Answering one generating request, in any protocol: keys, limits, the chat layer, the scheduler and pacing."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from echodraft.chat.completion import Completion, outcome_of
from echodraft.chat.events import Event
from echodraft.chat.prompter import Encoded, Prompter
from echodraft.chat.request import ChatRequest
from echodraft.config.sampling import SamplingParams
from echodraft.decoding.generation import Stats
from echodraft.decoding.scheduler import Closed, Scheduler
from echodraft.server.bodies import S, parse_body
from echodraft.server.errors import ApiError
from echodraft.server.exchange import Exchange
from echodraft.server.log import RequestLog
from echodraft.server.metrics import Metrics
from echodraft.server.pacing import Pace
from echodraft.server.peers import is_remote
from echodraft.server.presets import template_variables
from echodraft.server.protocols.wire import Body, Json, Reply, Speaker, encode
from echodraft.server.tenants import Tenant, Tenants
from echodraft.server.truncation import truncated
from echodraft.server.uploads import Uploads

T = TypeVar("T")
_WORKERS = 4  # each more thread that runs Python makes the event loop wait longer for its turn
_COUNTING_CONTEXT = 1 << 18  # a prompt is counted up to four times this many tokens
_REMOTE_PACE = Pace(discreet=False)


class _Answer(NamedTuple):
    request: ChatRequest
    completion: Completion
    reply: Reply


@dataclass(frozen=True)
class Service:
    model: str
    prompter: Prompter
    scheduler: Scheduler
    tenants: Tenants
    metrics: Metrics
    log: RequestLog
    sampling: SamplingParams  # the defaults
    queue_limit: int
    draft: bool = True
    pace: Pace | None = None
    paces_remote: bool = True
    reasoning: str = "auto"
    uploads: Uploads = field(default_factory=Uploads)
    _workers: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(_WORKERS))

    def authorise(self, request: Request) -> Tenant:
        return self.tenants.find(request.headers.get("authorization", ""), request.headers.get("x-api-key", ""))

    def requests_of(self, body: Body) -> list[ChatRequest]:
        requests, template = body.requests(self.sampling), self.prompter.template
        source = template.tool_source if requests[0].tools.offered else template.source
        variables = {**template_variables(source, self.reasoning), **requests[0].variables}
        requests = [replace(request, draft=request.draft and self.draft, variables=variables) for request in requests]
        return [truncated(request, self.prompter) for request in requests] if body.truncates else requests

    def encoded(self, body: Body) -> Encoded:
        """Clients count a prompt to learn how much of it must go, so it need not fit the context."""
        return self._counter.encode(self.requests_of(body)[0])

    @cached_property
    def _counter(self) -> Prompter:
        counter = Prompter(self.prompter.tokenizer, max(self.prompter.n_ctx, _COUNTING_CONTEXT))
        counter.template, counter.format = self.prompter.template, self.prompter.format
        return counter

    async def complete(self, request: Request, kind: type[Body]) -> Response:
        """Several answers are decoded together, and told one after another."""
        tenant = self.authorise(request)
        self._check_room()
        body, answers = await self._with_body(request, lambda data: self._prepare(data, kind, tenant))

        def ended(ending: str, stats: Stats) -> None:
            self.metrics.record(ending, stats)
            self.log.record(request.url.path, ending, stats)
            asyncio.get_running_loop().run_in_executor(None, tenant.lookup.save_if_due)

        pace = self.pace or (_REMOTE_PACE if self.paces_remote and is_remote(request) else None)
        may_note = body.stream and not self.pace
        exchanges = [
            Exchange(
                answer.completion,
                body.event_filter(),
                ended,
                live=body.stream,
                by_token=bool(body.stream and pace and answer.reply.shows_tokens),
                notes_progress=may_note and body.return_progress,
                notes_timings=may_note and body.timings_per_token,
            )
            for answer in answers
        ]
        self._check_room(len(exchanges))
        for exchange in exchanges:
            self.scheduler.submit(exchange.job)
        watcher = asyncio.create_task(_wait_for_disconnect(request))
        watcher.add_done_callback(lambda _: _cancel(exchanges))
        if body.stream:
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(_frames(exchanges, answers, pace, watcher), 200, headers, "text/event-stream")
        try:
            said = [await self._whole(exchange, watcher) for exchange in exchanges]
        finally:
            watcher.cancel()
        wholes = (answer.reply.whole(events) for answer, events in zip(answers, said, strict=True))
        return await self._aside(lambda: json_response(body.gathered(list(wholes))))

    def answering(self, kind: type[S], answer: Callable[[S], Json]) -> Callable[[Request], Awaitable[Response]]:
        """Make the handler of a route that runs no model."""

        async def handle(request: Request) -> Response:
            self.authorise(request)
            n_ctx = self.prompter.n_ctx
            return await self._with_body(request, lambda data: json_response(answer(parse_body(data, kind, n_ctx))))

        return handle

    async def _aside(self, work: Callable[[], T]) -> T:
        return await to_thread.run_sync(work, limiter=self._workers)

    async def _with_body(self, request: Request, work: Callable[[bytes], T]) -> T:
        async with self.uploads.body_of(request) as data:
            return await self._aside(lambda: work(data))

    async def _whole(self, exchange: Exchange, watcher: asyncio.Task[None]) -> list[Event]:
        started = time.monotonic()
        events, _ = await exchange.deliveries.get()
        if error := outcome_of(events).error:
            raise ApiError.of(error)
        if self.pace:
            await asyncio.wait(
                [watcher], timeout=self.pace.hold_s(outcome_of(events).stats, time.monotonic() - started)
            )
        return events

    def _check_room(self, answers: int = 1) -> None:
        if not self.scheduler.accepting:
            raise Closed
        if answers > (room := self.scheduler.slots + self.queue_limit):
            raise ApiError(400, f"{answers} answers are more than the server's slots and queue can hold ({room}).")
        if self.scheduler.load() + answers > room:
            self.metrics.outcomes.labels("refused").inc()
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def _prepare(self, data: bytes, kind: type[Body], tenant: Tenant) -> tuple[Body, list[_Answer]]:
        if not self.scheduler.accepting:
            raise Closed
        body = parse_body(data, kind, self.prompter.n_ctx)
        requests, answers = self.requests_of(body), []
        if self.pace and body.stream and requests[0].top_logprobs is not None:
            raise ApiError(400, "logprobs cannot be streamed under --pace.", "logprobs")
        for index, request in enumerate(requests):
            completion = self.prompter.prepare(request, tenant.lookup, tenant.tag)
            prompt, last = tuple(completion.generation.tokens), index == len(requests) - 1
            speaker = Speaker(self.model, self.prompter.tokenizer, request, prompt, bool(self.pace), index, last)
            answers.append(_Answer(request, completion, body.reply(speaker)))
        return body, answers


async def _frames(
    exchanges: list[Exchange], answers: list[_Answer], pace: Pace | None, watcher: asyncio.Task[None]
) -> AsyncIterator[bytes]:
    try:
        for exchange, (request, _, reply) in zip(exchanges, answers, strict=True):
            try:
                async for frame in (
                    pace.frames(exchange, reply, request.top_logprobs) if pace else exchange.frames(reply)
                ):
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
        exchange.job.cancelled = True
