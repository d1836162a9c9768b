"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from echodraft import __version__
from echodraft.config.sampling import SamplingParams
from echodraft.protocols import anthropic, anthropic_reply, llama_server
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.openai_chat import ChatBody
from echodraft.protocols.openai_responses import ResponsesBody
from echodraft.protocols.responder import GENERATING
from echodraft.protocols.wire import Body, Json
from echodraft.server.origins import OriginCheck
from echodraft.server.page import page_routes
from echodraft.server.service import Service, json_response

Handler = Callable[[Request], Awaitable[Response]]

_LLAMA_SERVER_ROUTES = (
    "/completion",
    "/completions",
    "/infill",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/props",
    "/lora-adapters",
    "/slots",
)
_UNSUPPORTED_ROUTES = ("embedding", "rerank", "images", "audio")


def create_app(service: Service) -> FastAPI:
    config = service.responder.config
    # In llama-server, "localhost" allows only the server's own pages, which is our default.
    origins = [origin for origin in config.origins if origin != "localhost"]
    prefix = config.api_prefix
    checks = [] if service.tenants.keyed else [Depends(OriginCheck(origins, f"{prefix}/"))]
    app = FastAPI(openapi_url=None, dependencies=checks)
    routes = {("POST", path): handler for path, handler in _posts(service).items()}
    routes |= {("GET", path): handler for path, handler in _gets(service).items()}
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
        service.log.refused(request, refusal)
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
    for name in _UNSUPPORTED_ROUTES:
        if name in path:
            return f"This server only generates text, and has no {name} routes."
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


def _posts(service: Service) -> dict[str, Handler]:
    responder, prompter = service.responder, service.responder.runtime.prompter

    def generating(kind: type[Body]) -> Handler:
        async def handle(request: Request) -> Response:
            return await service.complete(request, kind)

        return handle

    def counted(body: Body) -> Json:
        return {"input_tokens": len(responder.encoded(body).tokens)}

    def counted_for_openai(body: Body) -> Json:
        return {"object": "response.input_tokens"} | counted(body)

    def templated(body: Body) -> Json:
        rendered = responder.encoded(body).rendered
        return {"prompt": rendered and rendered.text}

    return {path: generating(kind) for path, kind in GENERATING.items()} | {
        "/v1/messages/count_tokens": service.answering(anthropic.MessagesBody, counted),
        "/v1/chat/completions/input_tokens": service.answering(ChatBody, counted_for_openai),
        "/chat/completions/input_tokens": service.answering(llama_server.NativeChatBody, counted_for_openai),
        "/v1/responses/input_tokens": service.answering(ResponsesBody, counted_for_openai),
        "/responses/input_tokens": service.answering(ResponsesBody, counted_for_openai),
        "/apply-template": service.answering(llama_server.NativeChatBody, templated),
        "/tokenize": service.answering(llama_server.TokenizeBody, lambda body: body.answer(prompter.tokenizer)),
        "/detokenize": service.answering(llama_server.DetokenizeBody, lambda body: body.answer(prompter.tokenizer)),
    }


def _gets(service: Service) -> dict[str, Handler]:
    responder, runtime = service.responder, service.responder.runtime
    prompter, scheduler = runtime.prompter, runtime.scheduler
    card: Json = {"id": responder.model, "object": "model", "created": int(time.time()), "owned_by": "echodraft"}
    # Clients look for the context length under OpenRouter's name, vLLM's or llama-server's.
    card |= {"context_length": prompter.n_ctx, "max_model_len": prompter.n_ctx, "meta": {"n_ctx": prompter.n_ctx}}
    card |= {"aliases": responder.config.alias, "tags": responder.config.tags}
    card |= anthropic_reply.model_card(responder.model, card["created"], prompter.n_ctx)
    properties = {
        "default_generation_settings": {
            "n_ctx": prompter.n_ctx,
            "params": llama_server.settings(SamplingParams.of(responder.defaults), responder.defaults.max_tokens),
        },
        "total_slots": scheduler.slots,
        "model_alias": responder.model,
        "model_path": responder.model,
        "chat_template": prompter.template.source,
        "chat_format": prompter.format.name,
        "bos_token": prompter.tokenizer.bos_text,
        "eos_token": prompter.tokenizer.eos_text,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"echodraft {__version__}",
    }

    adapters = [
        {"id": index, "path": path.name, "scale": scale} for index, (path, scale) in enumerate(runtime.config.adapters)
    ]

    def showing(value: Json | list[Json]) -> Handler:
        async def handle(request: Request) -> Response:
            service.authorise(request)
            return json_response(value)

        return handle

    async def health(request: Request) -> Response:
        if scheduler.failure:
            return json_response({"status": "failed", "error": scheduler.failure}, 503)
        if not scheduler.accepting:
            return json_response({"status": "stopping"}, 503)
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        service.authorise(request)
        response = Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)
        # By this, llama-server's scrapers see a restart. Some match its case, which `headers` would lower.
        response.raw_headers.append((b"Process-Start-Time-Unix", b"%d" % card["created"]))
        return response

    async def slots(request: Request) -> Response:
        service.authorise(request)
        if not responder.config.slots_route:
            raise ApiError(501, "This server was started with --no-slots.")
        busy = len(scheduler.running)
        if busy == scheduler.slots and request.query_params.get("fail_on_no_slot"):
            raise ApiError(503, "No slot is free.")
        return json_response(
            [{"id": at, "n_ctx": prompter.n_ctx, "is_processing": at < busy} for at in range(scheduler.slots)]
        )

    models = showing(
        {"object": "list", "data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]}
    )
    routes: dict[str, Handler] = {
        "/v1/models": models,
        "/models": models,
        "/v1/models/{name:path}": showing(card),
        "/props": showing(properties),
        "/lora-adapters": showing(adapters),
        "/health": health,
        "/v1/health": health,
        "/metrics": metrics,
        "/slots": slots,
    }
    if responder.config.ui:
        routes |= page_routes()
    return routes
