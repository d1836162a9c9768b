"""The routes that tell about the generating model, or use its tokenizer and its template, and run no pass."""

from fastapi import Request, Response

from echodraft import __version__
from echodraft.config.sampling import SamplingParams
from echodraft.protocols import anthropic, llama_server
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.openai_chat import ChatBody
from echodraft.protocols.openai_responses import ResponsesBody
from echodraft.protocols.responder import Responder
from echodraft.protocols.wire import Body, Json
from echodraft.server.gate import Gate, Handler, Routes, json_response
from echodraft.server.page import page_routes


def model_routes(gate: Gate, responder: Responder) -> Routes:
    routes = {("POST", path): handler for path, handler in _posts(gate, responder).items()}
    routes |= {("GET", path): handler for path, handler in _gets(gate, responder).items()}
    return routes | page_routes(gate) if responder.config.ui else routes


def _posts(gate: Gate, responder: Responder) -> dict[str, Handler]:
    tokenizer, n_ctx = responder.runtime.prompter.tokenizer, responder.runtime.info.n_ctx

    def counted(body: Body) -> Json:
        return {"input_tokens": len(responder.encoded(body).tokens)}

    def counted_for_openai(body: Body) -> Json:
        return {"object": "response.input_tokens"} | counted(body)

    def templated(body: Body) -> Json:
        rendered = responder.encoded(body).rendered
        return {"prompt": rendered and rendered.text}

    return {
        "/v1/messages/count_tokens": gate.answering(anthropic.MessagesBody, counted, n_ctx),
        "/v1/chat/completions/input_tokens": gate.answering(ChatBody, counted_for_openai, n_ctx),
        "/chat/completions/input_tokens": gate.answering(llama_server.NativeChatBody, counted_for_openai, n_ctx),
        "/v1/responses/input_tokens": gate.answering(ResponsesBody, counted_for_openai, n_ctx),
        "/responses/input_tokens": gate.answering(ResponsesBody, counted_for_openai, n_ctx),
        "/apply-template": gate.answering(llama_server.NativeChatBody, templated, n_ctx),
        "/tokenize": gate.answering(llama_server.TokenizeBody, lambda body: body.answer(tokenizer), n_ctx),
        "/detokenize": gate.answering(llama_server.DetokenizeBody, lambda body: body.answer(tokenizer), n_ctx),
    }


def _gets(gate: Gate, responder: Responder) -> dict[str, Handler]:
    runtime = responder.runtime
    prompter, scheduler = runtime.prompter, runtime.scheduler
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

    async def slots(request: Request) -> Response:
        gate.authorise(request)
        if not responder.config.slots_route:
            raise ApiError(501, "This server was started with --no-slots.")
        busy = len(scheduler.running)
        if busy == scheduler.slots and request.query_params.get("fail_on_no_slot"):
            raise ApiError(503, "No slot is free.")
        return json_response(
            [{"id": at, "n_ctx": prompter.n_ctx, "is_processing": at < busy} for at in range(scheduler.slots)]
        )

    return {"/props": gate.showing(properties), "/lora-adapters": gate.showing(adapters), "/slots": slots}
