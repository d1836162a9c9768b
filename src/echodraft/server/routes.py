"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from echodraft.decoding.completion import Completion, Prompter
from echodraft.drafting.drafter import Drafter
from echodraft.errors import EchodraftError
from echodraft.server.errors import ApiError
from echodraft.server.metrics import Metrics
from echodraft.server.pacing import Pace
from echodraft.server.replies import DONE, Reply, encode, event
from echodraft.server.scheduler import Job, Scheduler
from echodraft.server.schemas import MAX_BODY_BYTES, Body, ChatBody, CompletionBody, parse_body
from echodraft.server.tenants import Tenants


@dataclass(frozen=True)
class Service:
    model: str
    prompter: Prompter
    scheduler: Scheduler
    tenants: Tenants
    metrics: Metrics
    draft: bool = True
    pace: Pace | None = None

    def authorise(self, request: Request) -> Drafter:
        return self.tenants.drafter_for(request.headers.get("authorization", ""))

    async def complete(self, request: Request, kind: type[Body]) -> Response:
        drafter = self.authorise(request)
        self.scheduler.check_room()
        body, completion = await run_in_threadpool(self._prepare, await _read(request), kind, drafter)
        reply = Reply(body, completion.generation, self.prompter.tokenizer, self.model, discreet=bool(self.pace))
        job, started = Job(completion, live=body.stream), time.monotonic()
        self.scheduler.submit(job)
        watcher = asyncio.create_task(_cancel_on_disconnect(request, job))
        if body.stream:
            events = self.pace.events(job, reply, started) if self.pace else _events(job, reply)
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(_watched(events, job, watcher), media_type="text/event-stream", headers=headers)
        try:
            delta = reply.read(await job.updates.get())
        finally:
            watcher.cancel()
        if job.generation.error:
            raise ApiError.of(job.generation.error)
        if self.pace:
            await self.pace.hold(job.generation, started)
        return _json(reply.whole(delta))

    def _prepare(self, data: bytes, kind: type[Body], drafter: Drafter) -> tuple[Body, Completion]:
        body = parse_body(data, kind)
        options = body.options()
        if self.pace and body.stream and options.alternatives is not None:
            raise ApiError(400, "logprobs do not fit the equal-sized events of a paced stream.", "logprobs")
        drafting = drafter if self.draft and body.draft else None
        return body, self.prompter.prepare(body.decoder_prompt(), options, drafting, owner=drafter)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {"id": service.model, "object": "model", "created": int(time.time()), "owned_by": "echodraft"}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await service.complete(request, ChatBody)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await service.complete(request, CompletionBody)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.authorise(request)
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request) -> Response:
        service.authorise(request)
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"}) if service.scheduler.accepting else _json({"status": "stopping"}, 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.authorise(request)
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    for kind in (ApiError, EchodraftError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = ApiError(error.status_code, error.detail) if isinstance(error, HTTPException) else ApiError.of(error)
    return _json(refusal.body(), refusal.status, refusal.headers)


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The body was cut off.") from None
    return bytes(data)


async def _cancel_on_disconnect(request: Request, job: Job) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancelled = not job.generation.done


async def _watched(events: AsyncIterator[bytes], job: Job, watcher: asyncio.Task[None]) -> AsyncIterator[bytes]:
    try:
        async for each in events:
            yield each
    finally:
        job.cancelled = not job.generation.done
        watcher.cancel()


async def _events(job: Job, reply: Reply) -> AsyncIterator[bytes]:
    yield event(reply.opening())
    last = False
    while not last:
        update = await job.updates.get()
        delta, last = reply.read(update), update.last
        if delta.text or delta.calls or any(step.logprobs for step in delta.steps):
            yield event(reply.chunk(delta))
    error = job.generation.error
    yield b"".join(map(event, [ApiError.of(error).body()] if error else reply.closing())) + DONE
