"""What every request goes through, whichever model it is for: the keys, the limits on bodies, and the log."""

import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Request, Response

from echodraft.config.server import ServerConfig
from echodraft.protocols import anthropic_reply
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import S, parse_body
from echodraft.protocols.wire import Json, encode
from echodraft.server.keys import Keys
from echodraft.server.request_log import RequestLog
from echodraft.server.uploads import Uploads

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]
Routes = dict[tuple[str, str], Handler]  # by method and path
_WORKERS = 4  # each more thread that runs Python makes the event loop wait longer for its turn


class Service(Protocol):
    """The part of a server that one kind of model answers."""

    def routes(self) -> Routes: ...

    def model_cards(self) -> list[Json]: ...

    def trouble(self) -> Json | None:
        """Return what /health says, unless all is well."""

    def render_metrics(self) -> bytes: ...

    def start(self) -> None: ...

    def drain(self, grace_s: float) -> None:
        """Refuse new requests, and give the running ones this long."""

    async def finish(self) -> None:
        """Wait until the model is idle, and save what must outlast the server."""

    def save(self) -> None:
        """This is called last of all, whether or not `finish` was, and may raise."""


class Gate:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.started = int(time.time())
        self.keys = Keys(config.api_keys)
        self.log = RequestLog(config)
        self.uploads = Uploads()
        self._workers = CapacityLimiter(_WORKERS)

    def authorise(self, request: Request) -> int:
        """Return the number of the request's key."""
        return self.keys.find(request.headers.get("authorization", ""), request.headers.get("x-api-key", ""))

    async def on_worker(self, work: Callable[[], T]) -> T:
        return await to_thread.run_sync(work, limiter=self._workers)

    async def with_body(self, request: Request, work: Callable[[bytes], T]) -> T:
        async with self.uploads.body_of(request) as data:
            return await self.on_worker(lambda: work(data))

    def answering(self, kind: type[S], answer: Callable[[S], Json], n_ctx: int) -> Handler:
        """Make the handler of a route that runs no model."""

        async def handle(request: Request) -> Response:
            self.authorise(request)
            return await self.with_body(request, lambda data: json_response(answer(parse_body(data, kind, n_ctx))))

        return handle

    def showing(self, value: Json | list[Json]) -> Handler:
        async def handle(request: Request) -> Response:
            self.authorise(request)
            return json_response(value)

        return handle

    def model_card(self, name: str, n_ctx: int) -> Json:
        card: Json = {"id": name, "object": "model", "created": self.started, "owned_by": "echodraft"}
        # Clients look for the context length under OpenRouter's name, vLLM's or llama-server's.
        card |= {"context_length": n_ctx, "max_model_len": n_ctx, "meta": {"n_ctx": n_ctx}}
        return card | anthropic_reply.model_card(name, self.started, n_ctx)


def queue_full() -> ApiError:
    return ApiError(429, "The queue is full. Try again shortly.", code="queue_full")


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


async def wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
