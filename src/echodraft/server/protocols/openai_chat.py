"""OpenAI's /v1/chat/completions."""

import secrets
from typing import Any, Literal

from pydantic import Field

from echodraft.chat.completion import text_of
from echodraft.chat.events import CallArguments, CallStart, Event, Finish, Reasoning
from echodraft.chat.request import ChatRequest, Tools
from echodraft.server.bodies import Schema
from echodraft.server.errors import ApiError
from echodraft.server.protocols.openai import OpenAiBody, OpenAiReply
from echodraft.server.protocols.wire import Json, Reply, Speaker, frame

MAX_MESSAGES = 20_000
MAX_TOOLS = 1_024


class Function(Schema):
    name: str = Field(min_length=1, max_length=256)
    parameters: dict[str, Any] | None = None


class ToolSpec(Schema):
    type: Literal["function"]
    function: Function


class ChatBody(OpenAiBody):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolSpec = "auto"
    parallel_tool_calls: bool = True

    def request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        alternatives = self.top_logprobs if self.logprobs else None
        return self.request_for(self.messages, max_tokens, tools=self._tools(), parsed=True, alternatives=alternatives)

    def reply(self, speaker: Speaker) -> Reply:
        return _ChatReply(self, speaker)

    def _tools(self) -> Tools:
        if self.tool_choice == "none":
            return Tools()
        offered = [tool.model_dump(exclude_unset=True) for tool in self.tools]
        if isinstance(self.tool_choice, ToolSpec):
            return Tools(offered, "required", self.tool_choice.function.name, self.parallel_tool_calls)
        return Tools(offered, self.tool_choice, None, self.parallel_tool_calls)


class _ChatReply(OpenAiReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> bytes:
        return frame(self.envelope(self.chunk_object, [], {"delta": {"content": "", "role": "assistant"}}))

    def answer(self, events: list[Event]) -> Json:
        fields = _fields(events)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        return {"message": {"role": "assistant", "content": None if "tool_calls" in fields else ""} | fields}

    def delta(self, events: list[Event]) -> Json:
        ends = any(isinstance(event, Finish) for event in events)
        return {"delta": _fields(events) or ({} if ends else {"content": ""})}

    def logprobs(self, entries: list[Json]) -> Json:
        return {"content": entries}


def _fields(events: list[Event]) -> Json:
    calls: dict[int, Json] = {}
    for event in events:
        if isinstance(event, CallStart):
            identifier = secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits
            function = {"name": event.name, "arguments": ""}
            calls[event.index] = {"index": event.index, "id": identifier, "type": "function", "function": function}
        elif isinstance(event, CallArguments):
            call = calls.setdefault(event.index, {"index": event.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += event.text
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    fields = {"content": text_of(events), "reasoning_content": reasoning, "tool_calls": list(calls.values())}
    return {name: value for name, value in fields.items() if value}
