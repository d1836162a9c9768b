"""Anthropic's /v1/messages: the request."""

from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from echodraft.chat.request import ChatRequest, Tools
from echodraft.config.request import RequestParams, effort_variables, thinking_variables
from echodraft.protocols.anthropic_reply import MessagesReply
from echodraft.protocols.anthropic_tools import MessagesTool, ToolChange, after_changes, functions_of
from echodraft.protocols.bodies import BodyModel, Items
from echodraft.protocols.common_options import (
    LLAMA_IGNORED,
    MAX_MESSAGES,
    MAX_TOOLS,
    SamplingBody,
    StopStrings,
    ThinkingOptions,
)
from echodraft.protocols.content import plain_text, record_of, without_billing_line
from echodraft.protocols.deferred_tools import DeferredTools
from echodraft.protocols.filters import CallGate, EventFilter
from echodraft.protocols.wire import Json, ReplyContext, ReplyWriter

_UNREADABLE = ("redacted_thinking", "fallback")  # blocks that only Anthropic's servers can use
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_VENDOR_STEPS = ("_tool_use", "_tool_result", "mcp_tool_listing", "container_upload")  # how their types end


class MessagesBlock(ToolChange):
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    content: str | list[Any] | dict[str, Any] | None = None
    is_error: bool = False
    status: str = ""
    tool_changes: Items[ToolChange] | None = None  # of the turns that a summary stands for

    def result(self, deferred_tools: DeferredTools) -> Json:
        text = plain_text(deferred_tools.resolved(self.content), "A tool_result", from_tool=True)
        failed = self.is_error or self.status == "failed"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": f"Error: {text}" if failed else text}

    def as_text(self) -> str:
        if self.type == "text":
            return self.text
        if self.type == "compaction":  # a summary that stands for the earlier turns
            return plain_text(self.content, "A compaction block")
        block = self.model_dump(exclude_unset=True)
        return record_of(block) if self.type.endswith(_VENDOR_STEPS) else plain_text([block], "messages")


class MessagesTurn(BodyModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[MessagesBlock] = ""

    def messages(self, deferred_tools: DeferredTools) -> list[Json]:
        """Results of calls become messages of their own, before the turn's text."""
        parts = [MessagesBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results, calls, thoughts, texts = [], [], [], []
        for part in parts:
            if part.type == "tool_result":
                results.append(part.result(deferred_tools))
            elif part.type == "tool_use":
                function = {"name": part.name, "arguments": part.input}
                calls.append({"id": part.id, "type": "function", "function": function})
            elif part.type == "thinking":
                thoughts.append(part.thinking)
            elif part.type not in (*_UNREADABLE, *_TOOL_CHANGES):
                texts.append(part.as_text())
        message = {
            "role": self.role,
            "content": "\n".join(texts),
            "reasoning_content": "\n".join(thoughts) or None,
            "tool_calls": calls,
        }
        has_no_message = parts and all(part.type in ("tool_result", *_TOOL_CHANGES) for part in parts)
        return results if has_no_message else [*results, message]


class MessagesChoice(BodyModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def of(self, offered: list[Json]) -> Tools:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return Tools(offered, self.type, None, parallel)
        return Tools(offered, "required", self.name if self.type == "tool" else None, parallel)


class ThinkingConfig(BodyModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last allows only remarks between calls
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(BodyModel):
    shape: dict[str, Any] = Field(alias="schema")


class OutputConfig(BodyModel):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(SamplingBody, ThinkingOptions):
    ignored = LLAMA_IGNORED | (
        {"metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed", "diagnostics"}
        | {"billing_policy", "fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"}
        | {"container", "mcp_servers"}  # for tools that Anthropic runs
    )

    messages: Items[MessagesTurn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | list[Any] = ""
    max_tokens: int | None = None
    stop_sequences: StopStrings = Field([])
    tools: Items[MessagesTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: MessagesChoice = MessagesChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    @cached_property
    def current_tools(self) -> list[MessagesTool]:
        changes: list[ToolChange] = []
        for turn in self.messages:
            if isinstance(turn.content, str):
                continue
            for part in turn.content:
                candidates = part.tool_changes or [part]
                changes += [each for each in candidates if each.type in _TOOL_CHANGES]
        return after_changes(self.tools, changes)

    def request(self, defaults: RequestParams) -> ChatRequest:
        system = without_billing_line(plain_text(self.system, "system"))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        offered = functions_of(self.current_tools)
        deferred_tools = DeferredTools(offered)
        messages += [message for turn in self.messages for message in turn.messages(deferred_tools)]
        variables = self._thinking_variables(defaults)
        budget = self.thinking.budget_tokens if self.thinking else None
        shape = self.output_config.format or self.output_format
        continues = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        return self.request_with(
            defaults,
            self.max_tokens,
            self.stop_sequences,
            prompt=messages,
            tools=deferred_tools.narrowed(self.tool_choice.of(offered)),
            schema=shape.shape if shape else None,
            continues=continues,
            parsed=True,
            **self.template_fields(defaults, variables, budget),
        )

    def _thinking_variables(self, defaults: RequestParams) -> Json:
        """This protocol thinks only when it is asked to, and an effort alone does not ask. The server's flags may."""
        variables = effort_variables(self.output_config.effort)
        if self.thinking:
            return variables | thinking_variables(self.thinking.type in ("enabled", "adaptive"))
        switches = thinking_variables(True)
        told = defaults.template_variables | self.chat_template_kwargs
        has_budget = max(self.thinking_budget or 0, defaults.reasoning_budget) > 0
        thinks = next((bool(told[name]) for name in switches if name in told), has_budget)
        return variables | thinking_variables(thinks)

    def reply(self, context: ReplyContext) -> ReplyWriter:
        return MessagesReply(context)

    def event_filter(self) -> EventFilter:
        """Anthropic's clients complete any unfinished JSON, so a call waits for its end unless its tool asks not to."""
        eager = {tool.name for tool in self.current_tools if tool.eager_input_streaming}
        return CallGate(lambda name: name not in eager)
