"""Answering requests for embeddings and for reranking."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter, generate_latest

from echodraft.backends.llama.encoder import EncoderInput
from echodraft.engine.embedder import EncoderRuntime, Vectors
from echodraft.protocols.bodies import parse_body
from echodraft.protocols.llama_server import DetokenizeBody, TokenizeBody
from echodraft.protocols.retrieval import RETRIEVING, RetrievalBody
from echodraft.protocols.wire import Json
from echodraft.server.gate import Gate, Routes, Service, queue_full, wait_for_disconnect
from echodraft.util.errors import Closed

_POLL_S = 0.02


class RetrievalService(Service):
    """Requests take turns a pass at a time, so that a query does not wait for another's thousand documents."""

    def __init__(
        self, gate: Gate, encoders: dict[str, EncoderRuntime], norm: int, turn: AbstractContextManager[None]
    ) -> None:
        """`encoders` are by their names in responses. `turn` is held for each pass."""
        self._gate, self._encoders, self._norm, self._turn = gate, encoders, norm, turn
        self._thread = ThreadPoolExecutor(1, "echodraft-encoder")
        self._running = 0
        self._deadline = math.inf
        self._registry = registry = CollectorRegistry()
        self._outcomes = Counter(
            "echodraft_retrieval_requests",
            "Requests to embed or rank, by their ends",
            ["outcome"],
            registry=registry,
        )
        self._tokens = Counter("echodraft_retrieval_tokens", "Tokens embedded or ranked", registry=registry)

    def routes(self) -> Routes:
        routes: Routes = {}
        for name, encoder in self._encoders.items():
            for path, kind in RETRIEVING.items():
                if kind.ranks == (encoder.pooling == "rank"):
                    routes["POST", path] = partial(self._answer, name, encoder, kind)
        first = next(iter(self._encoders.values()))
        tokenizer, answering = first.tokenizer, self._gate.answering
        return routes | {
            ("POST", "/tokenize"): answering(TokenizeBody, lambda body: body.answer(tokenizer), first.n_ctx),
            ("POST", "/detokenize"): answering(DetokenizeBody, lambda body: body.answer(tokenizer), first.n_ctx),
        }

    def model_cards(self) -> list[Json]:
        cards = []
        for name, encoder in self._encoders.items():
            card = self._gate.model_card(name, encoder.n_ctx)
            card["meta"]["n_embd"] = encoder.dimensions
            cards.append(card)
        return cards

    def trouble(self) -> Json | None:
        return None if self._deadline == math.inf else {"status": "stopping"}

    def render_metrics(self) -> bytes:
        return generate_latest(self._registry)

    def start(self) -> None:
        """It has no work but requests."""

    def drain(self, grace_s: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace_s)

    async def finish(self) -> None:
        while self._running:
            await asyncio.sleep(_POLL_S)

    def save(self) -> None:
        """It keeps nothing."""
        self._thread.shutdown()

    async def _answer(
        self, name: str, encoder: EncoderRuntime, kind: type[RetrievalBody], request: Request
    ) -> Response:
        def prepare(data: bytes) -> tuple[RetrievalBody, list[EncoderInput]]:
            body = parse_body(data, kind, encoder.n_ctx)
            return body, body.inputs(encoder)

        self._gate.authorise(request)
        self._check_room()
        body, inputs = await self._gate.with_body(request, prepare)
        self._check_room()
        results = await self._run(request, encoder, inputs)
        tokens = sum(len(each.tokens) for each in inputs[: len(results)])
        ending = "done" if len(results) == len(inputs) else "cancelled"
        self._outcomes.labels(ending).inc()
        self._tokens.inc(tokens)
        self._gate.log.encoded(request, ending, len(results), tokens)
        if ending == "cancelled":
            return Response(status_code=499)  # which nobody reads
        respond = partial(body.response, name, results, tokens, self._norm)
        # Handing one vector to another thread would take longer than writing it.
        is_small = len(results) == 1 and results[0].ndim == 1
        return Response(respond() if is_small else await self._gate.on_worker(respond), media_type="application/json")

    async def _run(self, request: Request, encoder: EncoderRuntime, inputs: list[EncoderInput]) -> list[Vectors]:
        """Stops short if the client leaves."""

        def run_pass(group: list[EncoderInput]) -> list[Vectors]:
            with self._turn:
                return encoder.run_pass(group)

        results: list[Vectors] = []
        watcher = asyncio.create_task(wait_for_disconnect(request))
        self._running += 1
        try:
            for group in encoder.passes(inputs):
                if watcher.done():
                    break
                if time.monotonic() > self._deadline:
                    raise Closed
                results += await asyncio.wrap_future(self._thread.submit(run_pass, group))
        finally:
            self._running -= 1
            watcher.cancel()
        return results

    def _check_room(self) -> None:
        if self.trouble():
            raise Closed
        if self._running > self._gate.config.queue:
            self._outcomes.labels("refused").inc()
            raise queue_full()
