"""Other ways to put a conversation, for templates that refuse it or silently drop a part of it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import count, pairwise, product
from typing import Any, NamedTuple

from echodraft.chat.formats.table import Format, Syntax

Json = dict[str, Any]
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    'To call one, answer with:\n<tool_call>\n{{"name": NAME, "arguments": ARGUMENTS_OBJECT}}\n</tool_call>'
)
LABEL = r"echodraft\d+x"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ on its name


class Conversation(NamedTuple):
    messages: list[Json]
    tools: list[Json]


class Repair(NamedTuple):
    tools_as_text: bool
    tidiness: (
        int  # 1 puts the turns in the strictest order, 2 moves text beside a call too, and 3 has no system message
    )
    form: str  # "plain", "string arguments" or "typed parts"
    spelling: Syntax | None = None  # in which calls are written into their message's text

    def applied(self, conversation: Conversation) -> Conversation:
        messages, tools = conversation
        if self.tools_as_text:
            messages, tools = _with_tools_as_text(messages, tools), []
        if self.spelling:
            messages = [_with_calls_in_content(message, self.spelling) for message in messages]
        if self.tidiness:
            messages = _with_remarks_in_results(messages) if self.tidiness > 1 else messages
            messages, tools = _tidied(messages, keeps_system=self.tidiness < 3), [_filled(tool) for tool in tools]
        return Conversation([self._reformed(message) for message in messages], tools)

    def _reformed(self, message: Json) -> Json:
        if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
            message = dict.fromkeys(_REASONING_KEYS, reasoning) | message
        elif self.tidiness and message["role"] == "assistant":
            message = message | {"reasoning_content": ""}
        if self.form == "typed parts":
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.form == "string arguments" and "tool_calls" in message:
            calls = message["tool_calls"]
            return message | {
                "tool_calls": [_with_function(c, arguments=to_json(c["function"]["arguments"])) for c in calls]
            }
        return message


def repairs(knows_tools: bool, format: Format) -> Iterator[Repair]:
    """Yield them from the mildest, which changes nothing, on."""
    for tools_as_text in (False, True) if knows_tools else (True,):
        spellings = [None, format.calls[0]] if format.calls_in_content and not tools_as_text else [None]
        for tidiness, spelling, form in product(range(4), spellings, ("plain", "string arguments", "typed parts")):
            yield Repair(tools_as_text, tidiness, form, spelling)


def skeleton(conversation: Conversation) -> tuple[Conversation, list[str]]:
    """Return the conversation with a short label for each text, and the labels that a rendering of it must show."""
    labels, numbers = list[str](), count()

    def label() -> str:
        labels.append(f"echodraft{next(numbers)}x")
        return labels[-1]

    messages = []
    for message in conversation.messages:
        outline = message | {"content": label() if message["content"] else ""}
        if "tool_calls" in message:
            outline["tool_calls"] = [_with_function(call, arguments={"key": label()}) for call in message["tool_calls"]]
        messages.append(outline)
    return Conversation(messages, [_with_function(tool, name=label()) for tool in conversation.tools]), labels


def to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _with_function(entry: Mapping[str, Any], **changes: object) -> Json:
    return {**entry, "function": {**entry["function"], **changes}}


def _filled(tool: Json) -> Json:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": [], **(function.get("parameters") or {})}
    if isinstance(properties := parameters["properties"], Mapping):
        parameters["properties"] = {
            name: {"description": "", **each} if isinstance(each, Mapping) else each
            for name, each in properties.items()
        }
    return _with_function(tool, description=function.get("description") or "", parameters=parameters)


def _tidied(messages: list[Json], keeps_system: bool) -> list[Json]:
    """One system message, first; turns that alternate; no text beside a call; and ids that suit Mistral."""
    tidy: list[Json] = []
    for message in messages:
        if message["role"] == "system" and not (keeps_system and all(each["role"] == "system" for each in tidy[-1:])):
            message = message | {"role": "user"}
        if "tool_call_id" in message:
            message = message | {"tool_call_id": _short(message["tool_call_id"])}
        if message["content"] or "tool_calls" not in message:
            said = {key: value for key, value in message.items() if key != "tool_calls"}
            last = tidy[-1] if tidy else {}
            if last.get("role") == said["role"] != "tool" and "tool_calls" not in last:
                said = tidy.pop() | said | {"content": f"{last['content']}\n\n{said['content']}"}
            tidy.append(said)
        if "tool_calls" in message:
            calls = [call | {"id": _short(call.get("id")), "type": "function"} for call in message["tool_calls"]]
            tidy.append(
                ({"role": "assistant"} if message["content"] else message) | {"content": "", "tool_calls": calls}
            )
    return tidy


def _with_calls_in_content(message: Json, syntax: Syntax) -> Json:
    """Granite's and LFM2's templates show the tools, and leave the spelling of earlier calls to the client."""
    if "tool_calls" not in message:
        return message
    calls = []
    for function in (call["function"] for call in message["tool_calls"]):
        arguments = function["arguments"]
        in_python = syntax.arguments == "python" and isinstance(arguments, Mapping)
        text = (
            ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())
            if in_python
            else to_json(arguments)
        )
        before, _, after = syntax.written.partition("ARGUMENTS")
        calls.append(before.replace("NAME", function["name"]) + text + after)
    content = message["content"] + syntax.list_marks[0] + syntax.between.join(calls) + syntax.list_marks[1]
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _with_remarks_in_results(messages: list[Json]) -> list[Json]:
    """Mistral's older templates have no place for what was said beside a call, either in its turn or before it."""
    moved = list(messages)
    for index, (call, result) in enumerate(pairwise(messages)):
        if call["content"] and "tool_calls" in call and result["role"] == "tool":
            moved[index] = call | {"content": ""}
            moved[index + 1] = result | {
                "content": f"(Before this call, you said: {call['content']})\n{result['content']}"
            }
    return moved


def _short(identifier: object) -> str:
    return hashlib.sha256(repr(identifier).encode()).hexdigest()[:9]


def _with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Spell tools, calls and results out in the Hermes style."""
    spelled = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool" and (tools or "tool_call_id" in message):
            role, parts = "user", [f"<tool_response>\n{parts[0]}\n</tool_response>"]
        parts += [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        reasoning = {key: message[key] for key in _REASONING_KEYS if key in message}
        spelled.append({"role": role, "content": "\n".join(filter(None, parts)), **reasoning})
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format("\n".join(to_json(tool) for tool in tools))
        system = spelled.pop(0)["content"] + "\n\n" if spelled[0]["role"] == "system" else ""
        spelled.insert(0, {"role": "system", "content": system + instructions})
    return spelled
