"""Answering a request's body, with no HTTP. The server and `echodraft batch` both do it this way."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from echodraft.chat.completion import Completion
from echodraft.chat.events import Event
from echodraft.chat.prompter import Encoded
from echodraft.chat.request import ChatRequest
from echodraft.config.request import RequestParams
from echodraft.config.server import ServerConfig
from echodraft.drafting.lookup import Lookup
from echodraft.protocols.anthropic import MessagesBody
from echodraft.protocols.filters import EventFilter, ThinkTags
from echodraft.protocols.llama_server import InfillBody, NativeChatBody, NativeCompletionBody
from echodraft.protocols.openai_chat import ChatBody
from echodraft.protocols.openai_completions import CompletionBody
from echodraft.protocols.openai_responses import ResponsesBody
from echodraft.protocols.truncation import truncated
from echodraft.protocols.wire import Body, Reply, Speaker
from echodraft.runtime import Runtime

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
    reply: Reply


@dataclass(frozen=True)
class Responder:
    runtime: Runtime
    model: str  # its name in responses
    defaults: RequestParams
    config: ServerConfig = field(default_factory=ServerConfig)

    @property
    def discreet(self) -> bool:
        """Whether to withhold everything that shows how well drafting went."""
        return bool(self.config.pace or self.config.pace_rate)

    def check_defaults(self) -> None:
        """Find now what every request would be refused for, such as a bad grammar or a bias for no token."""
        self.prepare(NativeCompletionBody.model_validate({"prompt": [0]}), self.runtime.lookup)

    def encoded(self, body: Body) -> Encoded:
        return self.runtime.prompter.counter.encode(self._requests(body)[0])

    def prepare(self, body: Body, lookup: Lookup, owner: Hashable = None, *, one_off: bool = False) -> list[Answer]:
        requests, answers = self._requests(body), []
        for index, request in enumerate(requests):
            completion = self.runtime.prompter.prepare(replace(request, one_off=one_off), lookup, owner)
            prompt, last = tuple(completion.generation.tokens), index == len(requests) - 1
            speaker = Speaker(
                self.model, self.runtime.tokenizer, request, prompt, self.discreet, index, last, self.config.verbose
            )
            answers.append(Answer(request, completion, self._filter(body), body.reply(speaker)))
        return answers

    def _requests(self, body: Body) -> list[ChatRequest]:
        if isinstance(body, NativeChatBody) and not self.config.prefill_assistant:
            body = body.but(continue_final_message=body.continue_final_message)
        requests = body.requests(self.defaults)
        if self.config.skip_chat_parsing:
            requests = [replace(request, parsed=False) for request in requests]
        return [truncated(request, self.runtime.prompter) for request in requests] if body.truncates else requests

    def _filter(self, body: Body) -> EventFilter:
        if isinstance(body, ChatBody) and self.config.reasoning_format in ("none", "deepseek-legacy"):
            return ThinkTags(body.event_filter(), keeps_reasoning=self.config.reasoning_format != "none")
        return body.event_filter()


def whole_response(body: Body, answers: Sequence[Answer], filtered: Sequence[list[Event]]) -> object:
    return body.gathered([answer.reply.whole(events) for answer, events in zip(answers, filtered, strict=True)])


def served_defaults(runtime: Runtime, given: RequestParams) -> RequestParams:
    """A flag goes before the model's file, and that before OpenAI's temperature."""
    return given.over(RequestParams.of(runtime.model_sampling)).over(RequestParams(temperature=1))
