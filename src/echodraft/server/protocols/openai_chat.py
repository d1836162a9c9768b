"""OpenAI's /v1/chat/completions."""

import secrets
from dataclasses import asdict
from typing import Any, ClassVar, Literal

from pydantic import Field

from echodraft.chat.completion import text_of
from echodraft.chat.events import CallArguments, CallStart, Event, Finish, Reasoning
from echodraft.chat.reply import reply_of
from echodraft.chat.request import ChatRequest, Tools, effort_variables
from echodraft.decoding.sampling import Sampling
from echodraft.server.bodies import Items, Schema
from echodraft.server.errors import ApiError
from echodraft.server.protocols.deferred_tools import Catalogue
from echodraft.server.protocols.openai import OpenAiBody, OpenAiReply
from echodraft.server.protocols.options import MAX_MESSAGES, MAX_TOOLS
from echodraft.server.protocols.wire import Json, Reply, Speaker, frame


class Function(Schema):
    name: str = Field(min_length=1, max_length=256)
    description: Any = None  # named so that templates get the fields in the order that models were trained on
    parameters: dict[str, Any] | None = None


class ToolSpec(Schema):
    type: Literal["function"]
    function: Function


class ChatBody(OpenAiBody):
    first_content: ClassVar[str | None] = ""  # of a stream

    messages: Items[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Items[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolSpec = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def request(self, defaults: Sampling) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError(400, "continue_final_message rules out add_generation_prompt.", "add_generation_prompt")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        alternatives = self.top_logprobs if self.logprobs else None
        variables = effort_variables(self.reasoning_effort) | self.chat_template_kwargs
        variables |= {"add_generation_prompt": False} if self.add_generation_prompt is False else {}
        offered = [tool.model_dump(exclude_unset=True) for tool in self.tools]
        catalogue = Catalogue(offered)
        messages = [message | {"content": catalogue.resolved(message.get("content"))} for message in self.messages]
        return self.request_for(
            defaults,
            max_tokens,
            prompt=messages,
            tools=catalogue.narrowed(self._tools(offered)),
            variables=variables,
            continues=self.continue_final_message,
            parsed=True,
            alternatives=alternatives,
        )

    def reply(self, speaker: Speaker) -> Reply:
        return _ChatReply(self, speaker)

    def _tools(self, offered: list[Json]) -> Tools:
        if self.tool_choice == "none":
            return Tools()
        if isinstance(self.tool_choice, ToolSpec):
            return Tools(offered, "required", self.tool_choice.function.name, self.parallel_tool_calls)
        return Tools(offered, self.tool_choice, None, self.parallel_tool_calls)


class _ChatReply(OpenAiReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, speaker: Speaker) -> None:
        super().__init__(body, speaker)
        self._first_delta = {"content": body.first_content, "role": "assistant"}

    def opening(self) -> bytes:
        return frame(self.envelope(self.chunk_object, [], {"delta": self._first_delta}))

    def answer(self, events: list[Event]) -> Json:
        reply = reply_of(events)
        calls = [{"id": _call_id(), "type": "function", "function": asdict(call)} for call in reply.tool_calls]
        more = {name: value for name, value in (("reasoning_content", reply.reasoning), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": reply.content or (None if calls else ""), **more}}

    def delta(self, events: list[Event]) -> Json:
        ends = any(isinstance(event, Finish) for event in events)
        return {"delta": _fields(events) or ({} if ends else {"content": ""})}

    def logprobs(self, entries: list[Json]) -> Json:
        return {"content": entries}


def _call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits


def _fields(events: list[Event]) -> Json:
    calls: dict[int, Json] = {}
    for event in events:
        if isinstance(event, CallStart):
            function = {"name": event.name, "arguments": ""}
            calls[event.index] = {"index": event.index, "id": _call_id(), "type": "function", "function": function}
        elif isinstance(event, CallArguments):
            call = calls.setdefault(event.index, {"index": event.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += event.text
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    fields = {"content": text_of(events), "reasoning_content": reasoning, "tool_calls": list(calls.values())}
    return {name: value for name, value in fields.items() if value}
