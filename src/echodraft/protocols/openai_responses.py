"""OpenAI's /v1/responses: the request. Nothing is stored, so each request carries its whole history."""

from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import Field

from echodraft.chat.request import ChatRequest
from echodraft.config.request import RequestParams, effort_variables
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel, Items
from echodraft.protocols.common_options import LLAMA_IGNORED, MAX_MESSAGES, MAX_TOOLS, SamplingBody, ThinkingOptions
from echodraft.protocols.content import plain_text, record_of, without_billing_line
from echodraft.protocols.filters import CallGate, EventFilter
from echodraft.protocols.openai_responses_reply import ResponsesReply
from echodraft.protocols.openai_responses_tools import Callee, ResponsesChoice, ResponsesTool, ToolRegistry, ToolUpdate
from echodraft.protocols.wire import Json, ReplyContext, ReplyWriter

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_SETTINGS = ("additional_tools", "tool_search_output", "configuration_update")  # items that are no part of a message
# How the types of other items end. They tell what OpenAI's own models and tools did, or what those were told.
_VENDOR_STEPS = ("_call", "program", "mcp_list_tools", "mcp_approval_request")
_VENDOR_NOTES = ("_output", "mcp_approval_response", "current_time_reminder", "reasoning_deadline")
_ECHOED = {"tools", "tool_choice", "parallel_tool_calls", "instructions", "max_output_tokens", "truncation"}


class ReasoningConfig(BodyModel):
    effort: str | None = None


class TextFormat(BodyModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    shape: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool | None = None


class TextOptions(BodyModel):
    format: TextFormat = TextFormat()


class CacheOptions(BodyModel):
    prewarm: bool = False  # whether the prompt is only to be cached


class Item(BodyModel):
    type: str = "message"
    role: str | None = None
    content: str | list[Any] | None = None
    summary: list[Any] | None = None
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: Any = ""
    input: str = ""
    output: Any = None
    tools: Items[ResponsesTool] | ToolUpdate | list[dict[str, Any]] | None = Field(
        default=None, union_mode="left_to_right"
    )
    reasoning: ReasoningConfig | None = None
    text: TextOptions | None = None

    @property
    def by_assistant(self) -> bool:
        if self.type == "message":
            return self.role == "assistant"
        return self.type.endswith(("reasoning", *_VENDOR_STEPS))

    def as_text(self, name: str) -> str:
        if self.type == "message" and self.role is None:
            raise ApiError(400, f"{name} has no role. An id alone is not enough, since nothing is stored.", "input")
        if self.type in ("message", "reasoning"):
            return plain_text(self.content or self.summary, name)
        if self.type in _RESULTS:
            return plain_text(self.output, name, from_tool=True)
        if self.type.endswith((*_VENDOR_STEPS, *_VENDOR_NOTES)):
            return record_of(self.model_dump(exclude_unset=True))
        raise ApiError(
            400, f"{name} has the type {self.type!r:.40}, which is not supported: nothing is stored.", "input"
        )

    def call(self) -> Json:
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        function = {"name": Callee(self.name, self.namespace).full_name, "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class ResponsesBody(SamplingBody, ThinkingOptions):
    ignored = LLAMA_IGNORED | (
        {"user", "metadata", "client_metadata", "service_tier", "safety_identifier", "max_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_retention", "stream_options", "context_management", "access_programs"}
        | {"background_options", "image", "storage_routing", "personality"}
    )
    unsupported: ClassVar[dict[str, object]] = {"background": False}

    input: str | Items[Item] = Field([])
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: Items[ResponsesTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ResponsesChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextOptions = TextOptions()
    include: Items[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=20)
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = CacheOptions()

    @property
    def truncates(self) -> bool:
        return self.truncation == "auto"

    @cached_property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        if len(self.input) > MAX_MESSAGES:
            raise ApiError(400, f"input has more than {MAX_MESSAGES:,} items.", "input")
        return self.input

    @cached_property
    def registry(self) -> ToolRegistry:
        registry = ToolRegistry(self.tools)
        for item in self.items:
            if item.type not in _SETTINGS or not item.tools:
                continue
            if isinstance(item.tools, ToolUpdate):
                registry.update(item.tools)
                continue
            tools = [tool for tool in item.tools if isinstance(tool, ResponsesTool)]
            if len(tools) < len(item.tools):
                raise ApiError(400, "An item of input has tools that are not in the form of the request's.", "input")
            registry.add(tools)
        return registry

    def request(self, defaults: RequestParams) -> ChatRequest:
        effort, form = self.reasoning.effort, self.text.format
        for item in self.items:
            if item.type == "configuration_update":
                if item.reasoning:
                    effort = item.reasoning.effort
                if item.text:
                    form = item.text.format
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.request_with(
            defaults,
            0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            [],
            prompt=self._messages(),
            tools=self.registry.tools(self.tool_choice, self.parallel_tool_calls),
            schema=None if form.type == "text" else form.shape,
            strict=bool(form.strict),
            top_logprobs=self.top_logprobs if wants_logprobs else None,
            parsed=True,
            **self.template_fields(defaults, effort_variables(effort)),
        )

    def reply(self, context: ReplyContext) -> ReplyWriter:
        echoed: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        echoed |= self.model_dump(include=_ECHOED, exclude_unset=True)
        return ResponsesReply(context, self.registry.callees, echoed, prewarms=self.prompt_cache_options.prewarm)

    def event_filter(self) -> EventFilter:
        """Free text is known only when its call ends."""
        callees = self.registry.callees
        return CallGate(lambda name: callees[name].custom)

    def _messages(self) -> list[Json]:
        instructions = without_billing_line(self.instructions)
        messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        named = ((f"input[{index}]", item) for index, item in enumerate(self.items) if item.type not in _SETTINGS)
        for by_assistant, run in groupby(named, lambda pair: pair[1].by_assistant):
            if by_assistant:
                messages.append(_turn(list(run)))
            else:
                messages += filter(None, (_message(name, item) for name, item in run))
        if not messages:
            raise ApiError(400, "input holds no message.", "input")
        return messages


def _message(name: str, item: Item) -> Json | None:
    text = item.as_text(name)
    if item.type in _RESULTS:
        return {"role": "tool", "tool_call_id": item.call_id, "content": text}
    if item.role in ("system", "developer"):
        rest = without_billing_line(text)
        if rest != text:
            return {"role": item.role, "content": rest} if rest else None
    return {"role": item.role if item.type == "message" else "user", "content": text}


def _turn(items: list[tuple[str, Item]]) -> Json:
    """The reasoning, the text and the calls of one turn come as items, and make one message."""
    thoughts = (item.as_text(name) for name, item in items if item.type == "reasoning")
    texts = (item.as_text(name) for name, item in items if item.type not in ("reasoning", *_CALLS))
    return {
        "role": "assistant",
        "tool_calls": [item.call() for _, item in items if item.type in _CALLS],
        "reasoning_content": "\n".join(filter(None, thoughts)) or None,
        "content": "\n".join(filter(None, texts)) or None,
    }
