"""Anthropic's /v1/messages."""

import json
import secrets
from typing import Any, Literal

from pydantic import Field

from echodraft.chat.events import Event, Finish
from echodraft.chat.request import ChatRequest, Tools, effort_variables, thinking_variables
from echodraft.chat.templates import content_text
from echodraft.decoding.sampling import Sampling
from echodraft.server.bodies import Items, Schema
from echodraft.server.errors import ApiError
from echodraft.server.protocols.blocks import Block, Blocks
from echodraft.server.protocols.deferred_tools import Catalogue
from echodraft.server.protocols.options import MAX_MESSAGES, MAX_TOOLS, SamplingBody, Stops
from echodraft.server.protocols.wire import Json, Reply, Speaker, function_tool, named_frame

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
_BILLING = "x-anthropic-billing-header:"  # Claude Code's; it changes with each request, which would defeat the KV cache


class Part(Schema):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    content: str | list[Any] | None = None
    is_error: bool | None = None


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Part]

    def messages(self, catalogue: Catalogue) -> list[Json]:
        """Results of calls become messages of their own, before the turn's text."""
        parts = [Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        of: dict[str, list[Part]] = {
            kind: [] for kind in ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
        }
        for part in parts:
            if part.type not in of:
                raise ApiError(
                    400,
                    f"messages has a block of type {part.type!r:.40}; only text and tools are supported.",
                    "messages",
                )
            of[part.type].append(part)
        results = [
            {
                "role": "tool",
                "tool_call_id": part.tool_use_id,
                "content": "Error: " * bool(part.is_error)
                + content_text(catalogue.resolved(part.content), "A tool_result"),
            }
            for part in of["tool_result"]
        ]
        message = {
            "role": self.role,
            "content": "\n".join(part.text for part in of["text"]),
            "reasoning_content": "\n".join(part.thinking for part in of["thinking"]) or None,
            "tool_calls": [
                {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.input}}
                for part in of["tool_use"]
            ],
        }
        return results if results and len(results) == len(parts) else [*results, message]


class ToolSpec(Schema):
    type: Literal["custom"] | None = None
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def function(self) -> Json:
        return function_tool(
            self.name, self.description, self.input_schema, strict=self.strict, defer_loading=self.defer_loading
        )


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Schema):
    shape: dict[str, Any] = Field(alias="schema")


class OutputConfig(Schema):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(SamplingBody):
    harmless = frozenset({"metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed"})

    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | list[Any] = ""
    max_tokens: int | None = None
    stop_sequences: Stops = Field([])
    tools: Items[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    def request(self, defaults: Sampling) -> ChatRequest:
        system = content_text(self.system, "system")
        system = system.partition("\n")[2] if system.startswith(_BILLING) else system
        messages = [{"role": "system", "content": system}] if system else []
        catalogue = Catalogue(offered := [tool.function() for tool in self.tools])
        messages += [message for turn in self.messages for message in turn.messages(catalogue)]
        variables = effort_variables(self.output_config.effort)
        if self.thinking:
            variables |= thinking_variables(self.thinking.type != "disabled")
        shape = self.output_config.format or self.output_format
        return self.request_with(
            defaults,
            self.max_tokens,
            self.stop_sequences,
            prompt=messages,
            tools=catalogue.narrowed(self._tools(offered)),
            schema=shape and shape.shape,
            variables=variables | self.chat_template_kwargs,
            continues=messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"),
            parsed=True,
        )

    def reply(self, speaker: Speaker) -> Reply:
        return _MessagesReply(speaker)

    def _tools(self, offered: list[Json]) -> Tools:
        choice = self.tool_choice
        if choice.type == "none":
            return Tools()
        only = (choice.name or "") if choice.type == "tool" else None
        return Tools(
            offered, "auto" if choice.type == "auto" else "required", only, not choice.disable_parallel_tool_use
        )


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class _MessagesReply:
    shows_tokens = False

    def __init__(self, speaker: Speaker) -> None:
        self._speaker, self._blocks = speaker, Blocks()
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": speaker.model,
        }

    def whole(self, events: list[Event]) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        content = [_content(block, block.text) for block in self._blocks.whole(events)]
        return self._head | {"content": content, **_ending(finish), "usage": self._usage(finish)}

    def opening(self) -> bytes:
        usage = {"input_tokens": len(self._speaker.prompt), "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_frame("message_start", message=message)

    def chunk(self, events: list[Event], **notes: Json) -> bytes:
        frames = self._frames(events)
        return frames + named_frame("ping", **notes) if notes or not frames else frames

    def closing(self, finish: Finish) -> list[bytes]:
        ending = named_frame("message_delta", delta=_ending(finish), usage=self._usage(finish))
        return [self._frames([finish]) + ending, named_frame("message_stop")]

    def failure(self, error: ApiError) -> list[bytes]:
        return [named_frame("error", error=error_body(error)["error"])]

    def _frames(self, events: list[Event]) -> bytes:
        frames = []
        for change, block in self._blocks.changes(events):
            if change == "open":
                frames.append(named_frame("content_block_start", index=block.index, content_block=_content(block, "")))
            elif change == "grow":
                kind, key = {
                    "text": ("text", "text"),
                    "reasoning": ("thinking", "thinking"),
                    "call": ("input_json", "partial_json"),
                }[block.kind]
                frames.append(
                    named_frame(
                        "content_block_delta", index=block.index, delta={"type": f"{kind}_delta", key: block.pieces[-1]}
                    )
                )
            else:
                frames.append(named_frame("content_block_stop", index=block.index))
        return b"".join(frames)

    def _usage(self, finish: Finish) -> Json:
        stats = finish.outcome.stats
        cached = 0 if self._speaker.discreet else stats.cached_tokens
        return {
            "input_tokens": stats.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": stats.output_tokens,
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": json.loads(text or "{}")}
    return (
        {"type": "text", "text": text}
        if block.kind == "text"
        else {"type": "thinking", "thinking": text, "signature": ""}
    )


def _ending(finish: Finish) -> Json:
    usual = "max_tokens" if finish.outcome.reason == "length" else "stop_sequence" if finish.stop else "end_turn"
    return {"stop_reason": "tool_use" if finish.called else usual, "stop_sequence": finish.stop}
