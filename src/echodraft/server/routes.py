"""The HTTP application: the services' routes, those that every server has, and the form of errors."""

from collections.abc import Sequence

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException

from echodraft.protocols import anthropic_reply, llama_server
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.responder import GENERATING
from echodraft.protocols.retrieval import RETRIEVING
from echodraft.protocols.wire import Json
from echodraft.server.gate import Gate, Handler, Routes, Service, json_response
from echodraft.server.origins import OriginCheck

_LLAMA_SERVER_ROUTES = (
    "/completion",
    "/completions",
    "/infill",
    "/embedding",
    "/embeddings",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/props",
    "/lora-adapters",
    "/slots",
)
_UNSUPPORTED_ROUTES = ("images", "audio")


def create_app(gate: Gate, services: Sequence[Service]) -> FastAPI:
    """The first service is that of the main model, and has the routes that several offer."""
    config = gate.config
    # In llama-server, "localhost" allows only the server's own pages, which is our default.
    origins = [origin for origin in config.origins if origin != "localhost"]
    prefix = config.api_prefix
    checks = [] if gate.keys.accepted else [Depends(OriginCheck(origins, f"{prefix}/"))]
    app = FastAPI(openapi_url=None, dependencies=checks)
    routes: Routes = {}
    for offered in (*(service.routes() for service in services), _common_routes(gate, services)):
        routes |= {key: handler for key, handler in offered.items() if key not in routes}
    for (method, path), handler in routes.items():
        app.add_api_route(prefix + path, _guarded(handler), methods=[method])
    known = ", ".join(f"{method} {prefix}{path}" for method, path in routes if "{" not in path)

    async def refuse(request: Request, error: Exception) -> Response:
        path = request.url.path.removeprefix(prefix)
        if not isinstance(error, HTTPException):
            refusal = ApiError.of(error)
        elif error.status_code == 405 and request.method == "OPTIONS":
            return Response(headers=error.headers)  # a preflight that allows nothing
        elif error.status_code == 404:
            refusal = ApiError(404, f"{_why_missing(path)} Its routes are: {known}.")
        else:
            refusal = ApiError(error.status_code, error.detail)
        gate.log.refused(request, refusal)
        return json_response(_error_body(request, path, refusal), refusal.status, refusal.headers)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=config.cors_methods,
            allow_headers=config.cors_headers,
            allow_credentials=config.cors_credentials,
        )
    return app


def _why_missing(path: str) -> str:
    if path in GENERATING:
        return "This server generates no text, since it was started with --embedding or --rerank."
    if path in RETRIEVING:
        flag = "--rerank-model" if RETRIEVING[path].ranks else "--embedding-model"
        return f"This server has no model for that. Start it with {flag} NAME."
    for name in _UNSUPPORTED_ROUTES:
        if name in path:
            return f"This server has no {name} routes."
    return "There is no such route."


def _guarded(handler: Handler) -> Handler:
    """Starlette would log an unexpected exception with its message, which may quote the prompt."""

    async def handle(request: Request) -> Response:
        try:
            return await handler(request)
        except Exception as error:
            raise ApiError.of(error) from None

    return handle


def _error_body(request: Request, path: str, error: ApiError) -> Json:
    if path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in request.headers):
        return anthropic_reply.error_body(error)
    if path.startswith("/chat/"):
        return llama_server.chat_error_body(error)
    return llama_server.error_body(error) if path in _LLAMA_SERVER_ROUTES else error.body()


def _common_routes(gate: Gate, services: Sequence[Service]) -> Routes:
    cards = [card for service in services for card in service.model_cards()]
    cards[0] |= {"aliases": gate.config.alias, "tags": gate.config.tags}
    listing = {"object": "list", "data": cards, "has_more": False}
    listing |= {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    process = CollectorRegistry()
    ProcessCollector(registry=process)

    async def model(request: Request) -> Response:
        gate.authorise(request)
        return json_response(next((card for card in cards if card["id"] == request.path_params["name"]), cards[0]))

    async def health(request: Request) -> Response:
        for service in services:
            if trouble := service.trouble():
                return json_response(trouble, 503)
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        gate.authorise(request)
        text = generate_latest(process) + b"".join(service.render_metrics() for service in services)
        response = Response(text, media_type=CONTENT_TYPE_LATEST)
        # By this, llama-server's scrapers see a restart. Some match its case, which `headers` would lower.
        response.raw_headers.append((b"Process-Start-Time-Unix", b"%d" % gate.started))
        return response

    gets: dict[str, Handler] = {
        "/v1/models": gate.showing(listing),
        "/models": gate.showing(listing),
        "/v1/models/{name:path}": model,
        "/health": health,
        "/v1/health": health,
        "/metrics": metrics,
    }
    return {("GET", path): handler for path, handler in gets.items()}
