"""Other ways to put a conversation, for templates that refuse it, drop a part of it or move a part to the front.

Each repair changes only the messages that it is for, and never looks past the next answer. So a conversation that
grows keeps the prompt that it had, and the prompt cache stays of use.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from echodraft.chat.formats.definition import CallSyntax

Json = dict[str, Any]
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    'To call one, answer with:\n<tool_call>\n{{"name": NAME, "arguments": ARGUMENTS_OBJECT}}\n</tool_call>'
)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ on its name


class Conversation(NamedTuple):
    messages: list[Json]
    tools: list[Json]


@dataclass(frozen=True)
class Repairs:
    """The defaults change nothing."""

    tools_as_text: bool = False  # tools, calls and results are all spelled out, in the Hermes style
    fill_tools: bool = False  # every tool has a description and parameters, and every parameter a description
    fill_variables: bool = False  # what a template may read without checking is defined, and empty
    typed_parts: bool = False  # a content is a list of parts
    reasoning_as_part: bool = False  # reasoning is one of those parts
    string_arguments: bool = False
    short_ids: bool = False  # of nine characters, as Mistral wants them
    spelling: CallSyntax | None = None  # in which calls are written into their message's text
    results_as_user: bool = False
    one_call_a_turn: bool = False
    remarks: Literal["beside the call", "in a turn before", "in the result"] = "beside the call"
    user_after_result: Literal["directly", "after an empty answer", "in the result"] = "directly"
    first_system: Literal["kept", "joined", "as user"] = "kept"  # the system messages before any other
    late_system: Literal["kept", "as user", "in a result, or as user"] = "kept"
    join_turns: bool = False  # neighbours with one role become one message

    def applied(self, conversation: Conversation) -> Conversation:
        messages, tools = conversation
        if self.tools_as_text:
            messages, tools = _with_tools_as_text(messages, tools), []
        if self.fill_tools:
            tools = [_filled(tool) for tool in tools]
        messages = self._with_turns_repaired(self._with_calls_repaired(messages))
        return Conversation([self._reformed(message) for message in messages], tools)

    def _with_calls_repaired(self, messages: list[Json]) -> list[Json]:
        if self.one_call_a_turn:
            messages = _with_one_call_a_turn(messages)
        if self.remarks == "in a turn before":
            messages = [turn for message in messages for turn in _remark_then_calls(message)]
        elif self.remarks == "in the result":
            messages = _with_remarks_in_results(messages)
        if self.spelling:
            messages = [_with_calls_in_content(message, self.spelling) for message in messages]
        if self.results_as_user:
            messages = [_result_as_user(message) if message["role"] == "tool" else message for message in messages]
        if self.short_ids:
            messages = [_with_short_ids(message) for message in messages]
        return messages

    def _with_turns_repaired(self, messages: list[Json]) -> list[Json]:
        opening = list(takewhile(lambda message: message["role"] == "system", messages))
        rest = messages[len(opening) :]
        if self.first_system != "kept":
            opening = _with_turns_joined(opening)
        if self.first_system == "as user":
            opening = [_system_as_user(message) for message in opening]
        if self.late_system == "in a result, or as user":
            rest = _joined_to_results(rest, "system")
        if self.late_system != "kept":
            rest = [_system_as_user(message) for message in rest]
        if self.user_after_result == "after an empty answer":
            rest = _with_results_answered(rest)
        elif self.user_after_result == "in the result":
            rest = _joined_to_results(rest, "user")
        return _with_turns_joined(opening + rest) if self.join_turns else opening + rest

    def _reformed(self, message: Json) -> Json:
        reasoning = _reasoning_of(message)
        if reasoning:
            message = dict.fromkeys(_REASONING_KEYS, reasoning) | message
        elif self.fill_variables and message["role"] == "assistant":
            message = message | {"reasoning_content": ""}
        text_part = {"type": "text", "text": message["content"]}
        if reasoning and self.reasoning_as_part:
            message = message | {"content": [{"type": "thinking", "thinking": reasoning}, text_part]}
        elif self.typed_parts:
            message = message | {"content": [text_part]}
        if self.string_arguments and "tool_calls" in message:
            calls = [
                with_function(call, arguments=to_json(call["function"]["arguments"])) for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
        return message


def to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def with_function(entry: Mapping[str, Any], **changes: object) -> Json:
    """Return a tool or a call with some of its function's fields changed."""
    return {**entry, "function": {**entry["function"], **changes}}


def _reasoning_of(message: Json) -> Any:
    return next((message[key] for key in _REASONING_KEYS if key in message), None)


def _without_calls(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _joined(first: Json, second: Json) -> Json:
    """Return one message, in the role of the first, with the texts of both."""
    return second | first | {"content": f"{first['content']}\n\n{second['content']}"}


def _filled(tool: Json) -> Json:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": [], **(function.get("parameters") or {})}
    properties = parameters["properties"]
    if isinstance(properties, Mapping):
        parameters["properties"] = {
            name: {"description": "", **each} if isinstance(each, Mapping) else each
            for name, each in properties.items()
        }
    return with_function(tool, description=function.get("description") or "", parameters=parameters)


def _system_as_user(message: Json) -> Json:
    return message | {"role": "user"} if message["role"] == "system" else message


def _result_as_user(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _with_turns_joined(messages: list[Json]) -> list[Json]:
    joined: list[Json] = []
    for message in messages:
        last = joined[-1] if joined else {}
        same_speaker = last.get("role") == message["role"] and message["role"] != "tool"
        if same_speaker and "tool_calls" not in last and "tool_calls" not in message:
            joined[-1] = _joined(last, message)
        else:
            joined.append(message)
    return joined


def _with_results_answered(messages: list[Json]) -> list[Json]:
    """Mistral's templates want an answer between a result and the user's next message."""
    answered: list[Json] = []
    for message in messages:
        if message["role"] == "user" and answered and answered[-1]["role"] == "tool":
            answered.append({"role": "assistant", "content": ""})
        answered.append(message)
    return answered


def _joined_to_results(messages: list[Json], role: str) -> list[Json]:
    """Add the text of each message of this role that follows a result to that result."""
    joined: list[Json] = []
    for message in messages:
        if message["role"] == role and joined and joined[-1]["role"] == "tool":
            joined[-1] = _joined(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _with_one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Give each call a turn of its own, with its result after it. Results may have come in any order."""
    repaired: list[Json] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.get("tool_calls", ())) < 2:
            repaired.append(message)
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", messages[index:]))
        index += len(results)
        ids = [call.get("id") for call in message["tool_calls"]]
        for call in message["tool_calls"]:
            repaired.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            own = [result for result in results if result.get("tool_call_id") == call.get("id")]
            unclaimed = [result for result in results if result.get("tool_call_id") not in ids]
            if own or unclaimed:
                result = (own or unclaimed)[0]
                results.remove(result)
                repaired.append(result)
        repaired += results
    return repaired


def _remark_then_calls(message: Json) -> list[Json]:
    if not message["content"] or "tool_calls" not in message:
        return [message]
    return [_without_calls(message), {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]


def _with_remarks_in_results(messages: list[Json]) -> list[Json]:
    """Some templates have no place for what was said beside a call, either in its turn or before it."""
    moved = list(messages)
    for index, call in enumerate(messages[:-1]):
        result = messages[index + 1]
        if call["content"] and "tool_calls" in call and result["role"] == "tool":
            remark = f"(Before this call, you said: {call['content']})"
            moved[index] = call | {"content": ""}
            moved[index + 1] = result | {"content": f"{remark}\n{result['content']}"}
    return moved


def _with_calls_in_content(message: Json, syntax: CallSyntax) -> Json:
    """Granite's, LFM2's and SmolLM3's templates show the tools, and leave earlier calls for the client to spell."""
    if "tool_calls" not in message:
        return message
    calls = []
    for index, call in enumerate(message["tool_calls"]):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if syntax.arguments == "python" and isinstance(arguments, Mapping):
            text = ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())
        else:
            text = to_json(arguments)
        before, _, after = syntax.written.replace("INDEX", str(index)).partition("ARGUMENTS")
        calls.append(before.replace("NAME", name) + text + after)
    listed = syntax.list_marks[0] + syntax.between.join(calls) + syntax.list_marks[1]
    spelled = syntax.section[0] + listed + syntax.section[1]
    separator = "\n" if message["content"] and syntax.between == "\n" else ""
    return _without_calls(message) | {"content": message["content"] + separator + spelled}


def _with_short_ids(message: Json) -> Json:
    def short(identifier: object) -> str:
        return hashlib.sha256(repr(identifier).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        calls = [call | {"id": short(call.get("id")), "type": "function"} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    return message


def _with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Spell tools, calls and results out in the Hermes style."""
    spelled = []
    for message in messages:
        if message["role"] == "tool" and (tools or "tool_call_id" in message):
            message = _result_as_user(message)
        calls = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        content = "\n".join(filter(None, [message["content"], *calls]))
        reasoning = {key: message[key] for key in _REASONING_KEYS if key in message}
        spelled.append({"role": message["role"], "content": content, **reasoning})
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format("\n".join(to_json(tool) for tool in tools))
        system = spelled.pop(0)["content"] + "\n\n" if spelled[0]["role"] == "system" else ""
        spelled.insert(0, {"role": "system", "content": system + instructions})
    return spelled
