"""What the protocols share about tools. Templates and grammars know only functions, so every tool becomes one."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from echodraft.chat.request import Tools
from echodraft.protocols.wire import Json

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class AllowedTools(Tools):
    """All the tools stay in the prompt, so that its cache still serves, and only some may be called."""

    allowed: Collection[str] = ()

    def callable(self) -> list[Mapping[str, Any]]:
        return [function for function in super().callable() if function["name"] in self.allowed]


def function_tool(name: str, description: str | None, parameters: Json | None, **marks: bool | None) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, **marks}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def free_text_tool(name: str, description: str | None, grammar: object) -> Json:
    """OpenAI's custom tools take free text, which the model writes as a function's one argument."""
    rule = f"\nThe input must follow this grammar:\n{grammar}" if grammar else ""
    return function_tool(name, (description or "") + rule, _FREE_TEXT)


def free_text_in(arguments: str) -> str:
    text = parsed_arguments(arguments).get("input")
    return text if isinstance(text, str) else arguments


def parsed_arguments(arguments: str) -> Json:
    """Read a whole call's arguments. A number that no double can hold is kept as its text."""

    def number(text: str) -> object:
        value = float(text)
        if math.isinf(value):
            return text
        return int(text) if text.lstrip("-").isdigit() else value

    parsed: Json = json.loads(arguments, parse_float=number, parse_int=number, parse_constant=str, strict=False)
    return parsed
