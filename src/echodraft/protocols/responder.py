"""Answering a request's body, with no HTTP. The server and `echodraft batch` both do it this way."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from echodraft.chat.completion import Completion
from echodraft.chat.events import Event
from echodraft.chat.prompter import Encoded
from echodraft.chat.request import ChatRequest, ReasoningBudget
from echodraft.chat.templates.messages import Message
from echodraft.config.request import RequestParams
from echodraft.config.sampling import SERVED_SAMPLING
from echodraft.config.server import ReasoningFormat, ServerConfig
from echodraft.engine.runtime import Runtime, Tenant
from echodraft.protocols.anthropic import MessagesBody
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.common_options import Adapter, SamplingBody
from echodraft.protocols.filters import Echo, EventFilter, ThinkTags, without_reasoning
from echodraft.protocols.llama_server import InfillBody, NativeChatBody, NativeCompletionBody
from echodraft.protocols.openai_chat import ChatBody
from echodraft.protocols.openai_completions import CompletionBody
from echodraft.protocols.openai_responses import ResponsesBody
from echodraft.protocols.truncation import truncated
from echodraft.protocols.wire import Body, ReplyContext, ReplyWriter

GENERATING: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/chat/completions": NativeChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/completion": NativeCompletionBody,
    "/completions": NativeCompletionBody,
    "/infill": InfillBody,
}


class Answer(NamedTuple):
    """One of those that a body asks for. Submit its completion, and give its events to the filter and the reply."""

    request: ChatRequest
    completion: Completion
    filter: EventFilter
    reply: ReplyWriter


@dataclass(frozen=True)
class Responder:
    runtime: Runtime
    model: str  # its name in responses
    defaults: RequestParams
    config: ServerConfig = field(default_factory=ServerConfig)

    def check_defaults(self) -> None:
        """Find now what every request would be refused for, such as a bad grammar or a bias for no token."""
        self.prepare(NativeCompletionBody.model_validate({"prompt": [0]}))

    def encoded(self, body: Body) -> Encoded:
        return self.runtime.prompter.counter.encode(self._requests(body)[0])

    def prepare(self, body: Body, tenant: Tenant | None = None, *, one_off: bool = False) -> list[Answer]:
        requests, answers = self._requests(body), []
        scales = self._adapter_scales(body.lora) if isinstance(body, SamplingBody) else None
        if scales is not None:  # what the prompt cache holds was computed with the server's own scales
            requests = [replace(request, cold=True) for request in requests]
        for index, request in enumerate(requests):
            completion = self.runtime.prepare(replace(request, one_off=one_off), tenant)
            completion.generation.adapter_scales = scales
            context = ReplyContext(
                self.model,
                self.runtime.tokenizer,
                request,
                prompt=tuple(completion.generation.tokens),
                hides_drafting=self.config.hides_drafting,
                index=index,
                last=index == len(requests) - 1,
                verbose=self.config.verbose,
            )
            answers.append(Answer(request, completion, self._filter(body, request), body.reply(context)))
        return answers

    def _requests(self, body: Body) -> list[ChatRequest]:
        if isinstance(body, NativeChatBody) and not self.config.prefill_assistant:
            # A field that the client has set is left as it is, so mark it as set.
            body = body.replace(continue_final_message=body.continue_final_message)
        requests = [self._adjusted(body, request) for request in body.requests(self.defaults)]
        if isinstance(body, ChatBody) and body.documents:
            self._check_documents(requests[0])
        return [truncated(request, self.runtime.prompter) for request in requests] if body.truncates else requests

    def _adjusted(self, body: Body, request: ChatRequest) -> ChatRequest:
        if self._shows_reasoning_as_text(body):
            request = replace(request, stops=replace(request.stops, in_reasoning=True))
        if self.config.skip_chat_parsing:
            request = replace(request, parsed=False)
        if request.variables.get("enable_thinking") is False and self.runtime.prompter.always_opens_reasoning:
            request = replace(request, budget=ReasoningBudget(0))
        return request

    def _shows_reasoning_as_text(self, body: Body) -> bool:
        return isinstance(body, ChatBody) and body.include_reasoning and self._reasoning_format(body) == "none"

    def _reasoning_format(self, body: ChatBody) -> ReasoningFormat:
        return body.reasoning_format or self.config.reasoning_format

    def _adapter_scales(self, asked: Sequence[Adapter]) -> tuple[float, ...] | None:
        """As in llama-server, a list turns off the adapters that it leaves out. None is for the server's own scales."""
        loaded = [scale for _, scale in self.runtime.config.adapters]
        scales = [0.0] * len(loaded)
        for adapter in asked:
            if 0 <= adapter.id < len(loaded):
                scales[adapter.id] = adapter.scale
            elif adapter.scale:
                cause = f"lora names an adapter that is not loaded. --lora loaded {len(loaded)}, with ids from 0."
                raise ApiError(400, cause, "lora")
        return tuple(scales) if asked and scales != loaded else None

    def _check_documents(self, request: ChatRequest) -> None:
        counter = self.runtime.prompter.counter
        others = {name: value for name, value in request.variables.items() if name != "documents"}
        if counter.encode(request).tokens == counter.encode(replace(request, variables=others)).tokens:
            cause = "This model's chat template has no place for documents. Put their text in messages."
            raise ApiError(400, cause, "documents", "unsupported_parameter")

    def _filter(self, body: Body, request: ChatRequest) -> EventFilter:
        filter = body.event_filter()
        if not isinstance(body, ChatBody):
            return filter
        if body.echo and request.continues:
            filter = Echo(filter, cast(Sequence[Message], request.prompt)[-1].get("content") or "")
        if not body.include_reasoning:
            filter = without_reasoning(filter)
        reasoning_format = self._reasoning_format(body)
        if reasoning_format in ("none", "deepseek-legacy"):
            filter = ThinkTags(filter, keeps_reasoning=reasoning_format != "none")
        return filter


def whole_response(body: Body, answers: Sequence[Answer], filtered: Sequence[list[Event]]) -> object:
    return body.gathered([answer.reply.whole(events) for answer, events in zip(answers, filtered, strict=True)])


def served_defaults(runtime: Runtime, given: RequestParams) -> RequestParams:
    """A flag overrides the model's file, which overrides llama-server's defaults."""
    return given.with_defaults(RequestParams.of(runtime.model_sampling)).with_defaults(RequestParams(**SERVED_SAMPLING))
