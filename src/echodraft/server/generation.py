"""Answering requests to generate, in any protocol: keys, limits, the queue and pacing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from echodraft.chat.completion import outcome_of
from echodraft.chat.events import Event
from echodraft.config.engine import EngineConfig
from echodraft.decoding.generation import Outcome
from echodraft.engine.handle import Delivery
from echodraft.engine.runtime import Tenant
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import parse_body
from echodraft.protocols.responder import GENERATING, Answer, Responder, whole_response
from echodraft.protocols.wire import Body, Json, encode
from echodraft.server.exchange import Exchange, heartbeat_for
from echodraft.server.gate import Gate, Routes, Service, queue_full, wait_for_disconnect
from echodraft.server.metrics import Metrics
from echodraft.server.model_routes import model_routes
from echodraft.server.pacing import Pace
from echodraft.server.peers import is_remote
from echodraft.server.tenants import open_tenants
from echodraft.util.errors import Closed

_UNCHANGED = {"Cache-Control": "no-store, no-transform"}  # a proxy that compressed a response would undo its padding
_STRICT_SHARE = 0.5  # of plain speed with every slot busy, leaving room for long contexts and noise
_POLL_S = 0.02


class GenerationService(Service):
    def __init__(self, gate: Gate, responder: Responder, drafting: EngineConfig) -> None:
        """Each key gets a drafter with the corpus and history files of `drafting`."""
        runtime, config = responder.runtime, responder.config
        self.responder, self._gate, self._scheduler = responder, gate, runtime.scheduler
        self._tenants = open_tenants(gate.keys.accepted, runtime.tokenizer, drafting)
        self._metrics = Metrics(self._scheduler, shows_drafts=not config.hides_drafting)
        rate = _STRICT_SHARE / runtime.plain_pass_seconds() if config.pace_rate == "strict" else config.pace_rate
        self.pace = Pace(rate) if config.hides_drafting else None  # for every response

    def routes(self) -> Routes:
        routes: Routes = {("POST", path): partial(self._complete, kind) for path, kind in GENERATING.items()}
        return routes | model_routes(self._gate, self.responder)

    def model_cards(self) -> list[Json]:
        return [self._gate.model_card(self.responder.model, self.responder.runtime.prompter.n_ctx)]

    def trouble(self) -> Json | None:
        if self._scheduler.failure:
            return {"status": "failed", "error": self._scheduler.failure}
        return None if self._scheduler.accepting else {"status": "stopping"}

    def render_metrics(self) -> bytes:
        return self._metrics.render()

    def start(self) -> None:
        self._scheduler.start_idle_work()

    def drain(self, grace_s: float) -> None:
        self._scheduler.drain(grace_s)

    async def finish(self) -> None:
        with suppress(Exception):  # `save` is called again, and then reports what fails
            if self._scheduler.running:  # the process may be killed before their time is up
                await asyncio.to_thread(self._save_dynamic_caches)
        while self._scheduler.running:
            await asyncio.sleep(_POLL_S)
        with suppress(Exception):
            await asyncio.to_thread(self.save)

    def save(self) -> None:
        self._scheduler.close(0)
        try:
            self._save_dynamic_caches()
        finally:
            self.responder.runtime.save_prompts()

    def _save_dynamic_caches(self) -> None:
        for tenant in self._tenants:
            tenant.lookup.save()

    async def _complete(self, kind: type[Body], request: Request) -> Response:
        """Several answers are decoded together, and sent one after another."""
        tenant = self._tenants[self._gate.authorise(request)]
        self._check_room()
        body, answers = await self._gate.with_body(request, lambda data: self._prepare(data, kind, tenant))

        def ended(outcome: Outcome) -> None:
            ending = _ending_of(outcome)
            self._metrics.record(ending, outcome.stats)
            self._gate.log.answered(request, ending, outcome.stats)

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
        watcher = asyncio.create_task(wait_for_disconnect(request))
        watcher.add_done_callback(lambda _: _cancel(exchanges))
        if body.stream:
            frames = _frames(exchanges, answers, pace, watcher, heartbeat_for(body))
            return StreamingResponse(frames, 200, _UNCHANGED | {"X-Accel-Buffering": "no"}, "text/event-stream")
        try:
            events = [await _whole(exchange, pace, watcher) for exchange in exchanges]
            data = await self._gate.on_worker(lambda: encode(whole_response(body, answers, events)))
            if pace:
                data = await pace.whole(data, exchanges, answers, watcher)
        finally:
            watcher.cancel()
        return Response(data, 200, _UNCHANGED if pace else None, "application/json")

    def _pace_for(self, request: Request) -> Pace | None:
        pace = self.pace
        if self.responder.config.pace is None and not pace and is_remote(request):
            pace = Pace(hides_drafting=False)
        return pace and replace(pace, is_stopping=lambda: not self._scheduler.accepting)

    def _check_room(self, answers: int = 1) -> None:
        scheduler = self._scheduler
        if not scheduler.accepting:
            raise Closed
        room = scheduler.slots + self.responder.config.queue
        if answers > room:
            raise ApiError(400, f"{answers} answers are more than the server's slots and queue can hold ({room}).")
        if scheduler.load() + answers > room:
            self._metrics.outcomes.labels("refused").inc()
            raise queue_full()

    def _prepare(self, data: bytes, kind: type[Body], tenant: Tenant) -> tuple[Body, list[Answer]]:
        if not self._scheduler.accepting:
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


def _cancel(exchanges: list[Exchange]) -> None:
    for exchange in exchanges:
        exchange.handle.cancel()
