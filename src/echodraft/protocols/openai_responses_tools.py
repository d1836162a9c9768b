"""The tools of OpenAI's /v1/responses, which the request lists and its items may add to or change."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field

from echodraft.chat.request import Tools
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import BodyModel, Items
from echodraft.protocols.common_options import MAX_TOOLS
from echodraft.protocols.function_tools import AllowedTools, free_text_tool, function_tool
from echodraft.protocols.wire import Json


class Callee(NamedTuple):
    name: str
    namespace: str | None
    custom: bool = False  # whether it takes free text

    @property
    def full_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ResponsesTool(BodyModel):
    type: str
    name: str = Field("", max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] = Field({})
    tools: Items["ResponsesTool"] = Field([], max_length=MAX_TOOLS)

    def functions(self, namespace: str | None = None) -> Iterator[tuple[Callee, Json]]:
        """Built-in tools, such as web search, are known only to OpenAI's models, so the model is not offered them."""
        callee = Callee(self.name, namespace, self.type == "custom")
        if self.type == "namespace":
            for tool in self.tools:
                yield from tool.functions(self.name)
        elif self.type in ("function", "custom") and not self.name:
            raise ApiError(400, "Each tool needs a name.", "tools")
        elif self.type == "function":
            yield callee, function_tool(callee.full_name, self.description, self.parameters, strict=self.strict)
        elif self.type == "custom":
            yield callee, free_text_tool(callee.full_name, self.description, self.format.get("definition"))


class ToolReference(BodyModel):
    type: str
    name: str = ""
    namespace: str | None = None


class ResponsesChoice(ToolReference):
    mode: Literal["auto", "required"] = "auto"  # this and `tools` are for the type allowed_tools
    tools: Items[ToolReference] = Field([], max_length=MAX_TOOLS)


class ToolEntry(BodyModel):
    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(BodyModel):
    replace: Items[ToolEntry] | None = None
    add: Items[ToolEntry] = Field([])
    remove: Items[ToolReference] = Field([])


class ToolRegistry:
    """Every function that a request defines, by the name that the model knows it by."""

    def __init__(self, tools: Iterable[ResponsesTool]) -> None:
        self.callees: dict[str, Callee] = {}
        self._functions: dict[str, Json] = {}
        self._available: set[str] = set()
        self._changes = 0
        self.add(tools)

    def add(self, tools: Iterable[ResponsesTool]) -> None:
        for tool in tools:
            for callee, function in tool.functions():
                name = callee.full_name
                self.callees[name] = callee
                self._functions[name] = function
                self._available.add(name)
                if len(self.callees) > MAX_TOOLS:
                    raise ApiError(400, f"There are more than {MAX_TOOLS:,} tools, with those in namespaces.", "tools")

    def update(self, update: ToolUpdate) -> None:
        entries = [*(update.replace or ()), *update.add]
        self._changes += len(entries) + len(update.remove)
        if self._changes > 4 * MAX_TOOLS:  # each may be compared with every tool
            raise ApiError(400, f"input changes the tools more than {4 * MAX_TOOLS:,} times.", "input")
        if update.replace is not None:
            self._available.clear()
        self._available -= self._named(update.remove)
        self._available |= self._named(entry.reference for entry in entries if entry.reference)
        self.add(entry.definition for entry in entries if entry.definition)

    def tools(self, choice: Literal["none", "auto", "required"] | ResponsesChoice, parallel: bool) -> Tools:
        offered = [function for name, function in self._functions.items() if name in self._available]
        if not isinstance(choice, ResponsesChoice):
            return Tools(offered, choice, None, parallel)
        if choice.type == "allowed_tools":
            return AllowedTools(offered, choice.mode, None, parallel, allowed=self._named(choice.tools))
        if choice.type not in ("function", "custom", "namespace"):
            raise ApiError(400, f"tool_choice asks for {choice.type!r:.40}, which only OpenAI has.", "tool_choice")
        names = self._named([choice])
        if len(names) == 1:
            return Tools(offered, "required", names.pop(), parallel)
        return AllowedTools(offered, "required", None, parallel, allowed=names)

    def _named(self, references: Iterable[ToolReference]) -> set[str]:
        """A name without a namespace is that of a function outside all namespaces, or else of those inside."""
        names: set[str] = set()
        for reference in references:
            full_name = Callee(reference.name, reference.namespace).full_name
            if reference.type == "namespace":
                names.update(name for name, callee in self.callees.items() if callee.namespace == reference.name)
            elif reference.type not in ("function", "custom"):
                continue
            elif full_name in self.callees:
                names.add(full_name)
            elif not reference.namespace:
                names.update(
                    name
                    for name, callee in self.callees.items()
                    if reference.name in (callee.name, f"{callee.namespace}.{callee.name}")
                )
        return names
