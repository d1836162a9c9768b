"""OpenAI's /v1/chat/completions: the request."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from echodraft.chat.request import ChatRequest, Tools
from echodraft.config.request import RequestParams, effort_variables
from echodraft.config.server import ReasoningFormat
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel, Items
from echodraft.protocols.common_options import LLAMA_RAW_PROMPT, MAX_MESSAGES, MAX_TOOLS, ThinkingOptions
from echodraft.protocols.content import plain_text, without_billing_line
from echodraft.protocols.deferred_tools import DeferredTools
from echodraft.protocols.filters import CallGate, EventFilter
from echodraft.protocols.function_tools import AllowedTools, free_text_tool
from echodraft.protocols.openai import OpenAiBody
from echodraft.protocols.openai_chat_reply import ChatReply, FunctionsReply
from echodraft.protocols.wire import Json, ReplyContext, ReplyWriter


class FunctionDefinition(BodyModel):
    name: str = Field(min_length=1, max_length=256)
    description: Any = None  # named so that templates get the fields in the order that models were trained on
    parameters: dict[str, Any] | None = None


class CustomFormat(BodyModel):
    grammar: dict[str, Any] = Field(default={})


class Custom(BodyModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    format: CustomFormat = CustomFormat()


class ChatTool(BodyModel):
    type: Literal["function", "custom"]
    function: FunctionDefinition | None = None
    custom: Custom | None = None

    def as_function(self) -> Json:
        if self.type == "function" and self.function:
            return self.model_dump(exclude_unset=True)
        custom = self.custom
        if self.type == "custom" and custom:
            return free_text_tool(custom.name, custom.description, custom.format.grammar.get("definition"))
        raise ApiError(400, f"A tool of type {self.type} needs the field {self.type!r}.", "tools")

    @property
    def name(self) -> str:
        return str(self.as_function()["function"]["name"])


class Allowed(BodyModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool] = Field(max_length=MAX_TOOLS)


class AllowedChoice(BodyModel):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ChatBody(OpenAiBody, ThinkingOptions):
    ignored = OpenAiBody.ignored.union(LLAMA_RAW_PROMPT)
    first_content: ClassVar[str | None] = ""  # of a stream

    messages: Items[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Items[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Items[FunctionDefinition] = Field(
        [], max_length=MAX_TOOLS
    )  # the older form of tools, with one call a turn
    function_call: Literal["none", "auto"] | FunctionDefinition = "auto"
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat | None = None
    include_reasoning: bool = True  # vLLM's: whether the reply shows it
    parse_tool_calls: bool = True
    documents: Items[dict[str, Any]] = Field([], max_length=MAX_MESSAGES)  # for templates that have a place for them
    continue_final_message: bool | Literal["content"] = False
    add_generation_prompt: bool | None = None
    echo: bool = False  # whether the answer begins with the message that it continues

    def request(self, defaults: RequestParams) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError(400, "continue_final_message rules out add_generation_prompt.", "add_generation_prompt")
        if self.limit == 0 and not self.native:
            raise ApiError(400, "max_tokens must be at least 1. n_predict: 0 only caches the prompt.", "max_tokens")
        variables = effort_variables(self.reasoning_effort)
        if self.add_generation_prompt is False:
            variables["add_generation_prompt"] = False
        if self.documents:
            variables["documents"] = self.documents
        tools = (
            self._functions() if self.functions or isinstance(self.function_call, FunctionDefinition) else self._tools()
        )
        deferred_tools = DeferredTools(tools.offered)
        return self.request_for(
            defaults,
            self.limit,
            self.top_logprobs if self.logprobs else None,
            prompt=_plain_messages(self.messages, deferred_tools),
            tools=deferred_tools.narrowed(tools),
            continues=bool(self.continue_final_message),
            parsed=self.parse_tool_calls or not tools.callable(),
            **self.template_fields(defaults, variables),
        )

    def reply(self, context: ReplyContext) -> ReplyWriter:
        writer = FunctionsReply if self.functions else ChatReply
        return writer(self, context, self.first_content, self._custom_names())

    def event_filter(self) -> EventFilter:
        """Free text is known only when its call ends, and the older form has no place for a call after a broken one."""
        custom = self._custom_names()
        return CallGate(lambda name: bool(self.functions) or name in custom)

    def _custom_names(self) -> set[str]:
        return {tool.name for tool in self.tools if tool.type == "custom"}

    def _tools(self) -> Tools:
        offered = [tool.as_function() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, AllowedChoice):
            allowed = {tool.name for tool in choice.allowed_tools.tools}
            return AllowedTools(offered, choice.allowed_tools.mode, None, parallel, allowed=allowed)
        if isinstance(choice, ChatTool):
            return Tools(offered, "required", choice.name, parallel)
        return Tools(offered, choice, None, parallel)

    def _functions(self) -> Tools:
        if self.tools or self.tool_choice != "auto":
            raise ApiError(400, "functions and function_call cannot go with tools or tool_choice.", "functions")
        offered = [{"type": "function", "function": each.model_dump(exclude_unset=True)} for each in self.functions]
        if isinstance(self.function_call, FunctionDefinition):
            return Tools(offered, "required", self.function_call.name, parallel=False)
        return Tools(offered, self.function_call, parallel=False)


def _plain_messages(given: list[Json], deferred_tools: DeferredTools) -> list[Json]:
    """Give every message one text, and every call the form of a function's. The chat layer checks what is left."""
    messages = []
    call_id = "0" * 9  # the older form has no ids, so a result belongs to the call before it
    for index, message in enumerate(map(dict, given)):
        if message.get("role") == "function":
            message |= {"role": "tool", "tool_call_id": call_id, "content": message.get("content") or ""}
        if function := message.pop("function_call", None):
            call_id = f"{index:09}"
            message["tool_calls"] = message.get("tool_calls") or [
                {"id": call_id, "type": "function", "function": function}
            ]
        calls = message.get("tool_calls")
        if isinstance(calls, list):
            message["tool_calls"] = [_function_call(call) for call in calls]
        role, content = message.get("role"), message.get("content")
        refusal = message.pop("refusal", None)
        if refusal and not content:
            content = refusal
        if content is not None:
            text = plain_text(deferred_tools.resolved(content), f"messages[{index}].content", from_tool=role == "tool")
            message["content"] = without_billing_line(text) if role in ("system", "developer") else text
            if text and not message["content"]:  # it held only that line
                continue
        messages.append(message)
    return messages


def _function_call(call: object) -> object:
    if not isinstance(call, dict) or not isinstance(call.get("custom"), dict):
        return call
    custom = call["custom"]
    function = {"name": custom.get("name", ""), "arguments": {"input": custom.get("input", "")}}
    return {"id": call.get("id", ""), "type": "function", "function": function}
