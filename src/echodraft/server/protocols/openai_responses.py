"""OpenAI's /v1/responses: the request. Nothing is stored, so each request carries its whole history."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from echodraft.chat.request import ChatRequest, Tools, effort_variables
from echodraft.chat.templates import content_text
from echodraft.decoding.sampling import Sampling
from echodraft.server.bodies import Items, Schema
from echodraft.server.errors import ApiError
from echodraft.server.protocols.openai_responses_reply import Callee, ResponsesReply
from echodraft.server.protocols.options import MAX_MESSAGES, MAX_TOOLS, SamplingBody
from echodraft.server.protocols.wire import Json, Reply, Speaker, function_tool

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(Schema):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: str | None = None
    content: str | list[Any] | None = None
    summary: list[Any] | None = None
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: str | list[Any] | None = None


class ToolSpec(Schema):
    type: str
    name: str = Field("", max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: Items["ToolSpec"] = Field([], max_length=MAX_TOOLS)

    def functions(self, namespace: str | None = None) -> Iterator[tuple[Callee, Json]]:
        """Hosted tools, such as web search, are OpenAI's to run, so the model is not offered them."""
        callee = Callee(self.name, namespace, self.type == "custom")
        if self.type == "namespace":
            yield from (function for tool in self.tools for function in tool.functions(self.name))
        elif self.type in ("function", "custom") and not self.name:
            raise ApiError(400, "Each tool needs a name.", "tools")
        elif self.type == "function":
            yield callee, function_tool(callee.full_name, self.description, self.parameters, strict=self.strict)
        elif self.type == "custom":
            grammar = (self.format or {}).get("definition")
            description = f"{self.description or ''}" + (
                f"\nThe input must follow this grammar:\n{grammar}" if grammar else ""
            )
            yield callee, function_tool(callee.full_name, description, _FREE_TEXT)


class NamedTool(Schema):
    type: Literal["function", "custom"]
    name: str


class Reasoning(Schema):
    effort: str | None = None


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    shape: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool | None = None


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ResponsesBody(SamplingBody):
    harmless = frozenset(
        {"user", "metadata", "client_metadata", "store", "include", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "truncation", "max_tool_calls"}
        | {"stream_options"}
    )
    lacking: ClassVar[dict[str, object]] = {"background": False, "top_logprobs": 0}

    input: str | Items[Item]
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: Items[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    chat_template_kwargs: dict[str, Any] = Field({})

    def request(self, defaults: Sampling) -> ChatRequest:
        form = self.text.format
        return self.request_with(
            defaults,
            self.max_output_tokens,
            [],
            prompt=self._messages(),
            tools=self._tools(),
            schema=None if form.type == "text" else form.shape,
            strict=bool(form.strict),
            variables=effort_variables(self.reasoning.effort) | self.chat_template_kwargs,
            parsed=True,
        )

    def reply(self, speaker: Speaker) -> Reply:
        callees = {callee.full_name: callee for tool in self.tools for callee, _ in tool.functions()}
        return ResponsesReply(speaker, callees, self.model_dump(include={"tool_choice", "parallel_tool_calls"}))

    def _messages(self) -> list[Json]:
        """The reasoning, the text and the calls of one turn come as items, and make one message."""
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if len(items) > MAX_MESSAGES:
            raise ApiError(400, f"input has more than {MAX_MESSAGES:,} items.", "input")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            text = content_text(item.output or item.content or item.summary, f"input[{index}]")
            if item.type.endswith("_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": text})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "tool_calls": []})
                _add_to_turn(messages[-1], item, text)
        return messages

    def _tools(self) -> Tools:
        if self.tool_choice == "none":
            return Tools()
        offered = [function for tool in self.tools for _, function in tool.functions()]
        if isinstance(self.tool_choice, NamedTool):
            return Tools(offered, "required", self.tool_choice.name, self.parallel_tool_calls)
        return Tools(offered, self.tool_choice, None, self.parallel_tool_calls)


def _add_to_turn(turn: Json, item: Item, text: str) -> None:
    if item.type.endswith("_call"):
        arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
        function = {"name": Callee(item.name, item.namespace, False).full_name, "arguments": arguments}
        turn["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
    else:
        key = "reasoning_content" if item.type == "reasoning" else "content"
        turn[key] = "\n".join(filter(None, (turn.get(key), text))) or None
