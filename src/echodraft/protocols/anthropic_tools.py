"""The tools of Anthropic's /v1/messages."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel
from echodraft.protocols.common_options import MAX_TOOLS
from echodraft.protocols.function_tools import function_tool
from echodraft.protocols.wire import Json


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _commands(*names: str) -> Json:
    return {"type": "string", "enum": ["view", "create", "str_replace", "insert", *names]}


_TEXT = {"type": "string"}
_FILE_FIELDS: dict[str, Json] = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": {"type": "integer"},
    "view_range": {"type": "array", "items": {"type": "integer"}},
}
# The client runs these, and sends no schema because Anthropic's models know them. Their types end with a date.
_BUILT_IN = {
    "bash": ("Run a command in a lasting shell.", _object([], command=_TEXT, restart={"type": "boolean"})),
    "text_editor": (
        "View a file or a folder, create a file, replace a unique old_str by new_str, or insert after a line.",
        _object(["command", "path"], command=_commands(), **_FILE_FIELDS),
    ),
    "memory": (
        "View and edit your notes, which are files under /memories that outlast this conversation.",
        _object(["command"], command=_commands("delete", "rename"), **_FILE_FIELDS, old_path=_TEXT, new_path=_TEXT),
    ),
}


class MessagesTool(BodyModel):
    type: str = "custom"
    name: str = Field("", max_length=256)
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool = False

    def function(self, *, may_defer: bool) -> Json | None:
        """Tools that Anthropic runs, and those that work on screenshots, are not offered to the model."""
        built_in = _BUILT_IN.get(self.type.rpartition("_")[0])
        if self.type != "custom" and not built_in and self.input_schema is None:
            if self.type.rpartition("_")[2].isdigit() or self.type.startswith(("tool_search_", "mcp_")):
                return None
            raise ApiError(400, f"tools has a tool of the unknown type {self.type!r:.40}.", "tools")
        if not self.name:
            raise ApiError(400, "Each tool needs a name.", "tools")
        description, parameters = built_in or (self.description, self.input_schema)
        if self.input_examples:
            description = f"{description or ''}\nExamples: {json.dumps(self.input_examples, ensure_ascii=False)}"
        deferred = self.defer_loading if may_defer else None
        return function_tool(self.name, description, parameters, strict=self.strict, defer_loading=deferred)


class ChangedTool(BodyModel):
    type: str
    name: str = ""
    definition: MessagesTool | None = None


class ToolChange(BodyModel):
    """A block of the conversation that adds a tool, or takes one away."""

    type: str
    tool: ChangedTool | None = None


def after_changes(tools: list[MessagesTool], changes: Iterable[ToolChange]) -> list[MessagesTool]:
    """Return the tools in effect at the end. References to MCP servers' tools, which Anthropic runs, are unused."""
    known, removed = {tool.name: tool for tool in tools}, set[str]()
    changed = [(change.type == "tool_addition", change.tool) for change in changes if change.tool]
    for adds, tool in changed:
        if tool.definition:
            name = tool.definition.name
            known[name] = tool.definition
        elif tool.type == "tool_reference":
            name = tool.name
            if name not in known:
                raise ApiError(400, f"A tool_reference names {name!r:.80}, which tools does not list.", "messages")
            known[name] = known[name].model_copy(update={"defer_loading": None})
        else:
            continue
        if adds:
            removed.discard(name)
        else:
            removed.add(name)
    if len(known) > MAX_TOOLS:
        raise ApiError(400, f"There are more than {MAX_TOOLS:,} tools, with those that messages add.", "tools")
    return [tool for name, tool in known.items() if name not in removed] if changed else tools


def functions_of(tools: list[MessagesTool]) -> list[Json]:
    """If Anthropic's own search was to find the deferred tools, nothing here would, so all are shown."""
    may_defer = not any(tool.type.startswith("tool_search_") for tool in tools)
    functions = [tool.function(may_defer=may_defer) for tool in tools]
    return [function for function in functions if function]
