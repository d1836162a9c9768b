"""Checking chat messages, and putting them in the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from echodraft.util.errors import EchodraftError, check_text

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Check messages in OpenAI's form, and return them as templates expect them: each content one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise EchodraftError("The prompt must be a string or a list of one or more chat messages.")
    plain = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EchodraftError(f"messages[{index}] must be an object with a role and a content.")
        if message.get("content") is None and message["role"] != "assistant":
            raise EchodraftError(f"messages[{index}] has no content.")
        entry = {key: value for key, value in message.items() if value is not None and value != []}
        entry["role"] = "system" if message["role"] == "developer" else message["role"]
        entry["content"] = content_text(message.get("content"), f"messages[{index}].content")
        if "tool_calls" in entry:
            entry["tool_calls"] = _plain_calls(entry["tool_calls"], f"messages[{index}].tool_calls")
        plain.append(entry)
    return plain


def content_text(content: object, name: str, separator: str = "\n") -> str:
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise EchodraftError(f"{name} has a part of type {kind!r:.40}; only text is supported.")
        content = separator.join(part["text"] for part in content)
    check_text(name, "" if content is None else content)
    return str(content or "")


def function_of(tool: object) -> Mapping[str, Any]:
    """Check a tool, which is in OpenAI's form or is only its function, and return the function."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise EchodraftError("tools must list objects, each with a function that has a name.")
    return function


def _plain_calls(calls: Any, name: str) -> list[dict[str, Any]]:
    def parsed(arguments: object) -> object:
        try:
            return json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return arguments

    def plain(call: Any) -> dict[str, Any]:
        function = call["function"]
        return {**call, "function": {"name": function["name"], "arguments": parsed(function.get("arguments", {}))}}

    try:
        return [plain(call) for call in calls]
    except (LookupError, TypeError, AttributeError):
        raise EchodraftError(f"{name} must list calls, each with a function that has a name.") from None
