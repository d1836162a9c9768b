"""Tools marked `defer_loading` stay out of the prompt until a tool's result refers to them.

An agent with many tools so has a short prompt, whose beginning stays in the prompt cache when it finds another.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from echodraft.chat.request import Tools
from echodraft.chat.templates.messages import Tool
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.wire import Json


class DeferredTools:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._functions = {tool["function"]["name"]: _unmarked(tool)["function"] for tool in tools}
        self._referred: set[str] = set()

    def resolved(self, content: object) -> object:
        """Put each referred tool's definition in its reference's place."""
        if not isinstance(content, list):
            return content
        return [self._definition(part) if _is_reference(part) else part for part in content]

    def narrowed(self, tools: Tools) -> Tools:
        """Call this once all content is resolved. With no tool to search by, none is held back."""
        shown = [tool for tool in tools.offered if not _is_deferred(tool) or _name(tool) == tools.only]
        if not shown:
            shown = list(tools.offered)
        found = self._referred.difference(map(_name, shown))
        return replace(
            tools,
            offered=[_unmarked(tool) for tool in shown],
            found=[_unmarked(tool) for tool in tools.offered if _name(tool) in found],
        )

    def _definition(self, reference: Json) -> Json:
        name = reference.get("tool_name", reference.get("name"))
        if not isinstance(name, str) or name not in self._functions:
            raise ApiError(400, f"A tool_reference names {name!r:.80}, which tools does not list.", "messages")
        if name in self._referred:  # or a small request could spell out one large tool without end
            return {"text": f"{name} is defined above."}
        self._referred.add(name)
        definition = json.dumps(self._functions[name], ensure_ascii=False)
        return {"text": f"<additional_tools>\n{definition}\n</additional_tools>"}


def _name(tool: Tool) -> str:
    return str(tool["function"]["name"])


def _is_deferred(tool: Tool) -> bool:
    return bool(tool["function"].get("defer_loading"))


def _unmarked(tool: Tool) -> Json:
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key != "defer_loading"}}


def _is_reference(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_reference"
