"""The HTTP routes."""

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from echodraft.errors import EchodraftError
from echodraft.server.errors import ApiError
from echodraft.server.protocols.openai_chat import ChatBody
from echodraft.server.protocols.openai_completions import CompletionBody
from echodraft.server.service import Service, json_response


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
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request) -> Response:
        service.authorise(request)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return (
            json_response({"status": "ok"})
            if service.scheduler.accepting
            else json_response({"status": "stopping"}, 503)
        )

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.authorise(request)
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    for kind in (ApiError, EchodraftError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = ApiError(error.status_code, error.detail) if isinstance(error, HTTPException) else ApiError.of(error)
    return json_response(refusal.body(), refusal.status, refusal.headers)
