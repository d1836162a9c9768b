"""A whole reply, gathered from events, and the public parser that makes one from a model's text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from echodraft.chat.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning, Text
from echodraft.chat.formats import named_format
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.templates import Tool
from echodraft.errors import EchodraftError, check_text


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str
    tool_calls: list[ToolCall]  # whole ones only


def reply_of(events: Iterable[Event]) -> Reply:
    parts: dict[object, list[str]] = {Text: [], Reasoning: []}
    calls = []
    for event in events:
        if isinstance(event, Text | Reasoning):
            parts[type(event)].append(event.text)
        elif isinstance(event, CallStart):
            parts[event.index] = [event.name]
        elif isinstance(event, CallArguments):
            parts[event.index].append(event.text)
        elif isinstance(event, CallEnd) and not event.broken:
            calls.append(ToolCall(parts[event.index][0], "".join(parts[event.index][1:])))
    return Reply("".join(parts[Text]), "".join(parts[Reasoning]), calls)


class ReplyParser:
    """Splits a model's output into text, reasoning and tool calls, as it streams.

    `tools` are in OpenAI's form, and no others can be called. `prompt` is the prompt's last few hundred
    characters, since a template may have opened the reasoning there.
    """

    def __init__(self, format: str, tools: Sequence[Tool] | None = (), prompt: str = "") -> None:
        check_text("prompt", prompt)
        for tool in tools or ():
            function = tool.get("function", tool) if isinstance(tool, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise EchodraftError("tools must list objects, each with a function that has a name.")
        self._parser: Parser | None = Parser(named_format(format), tools or (), prompt)
        self._events: list[Content] = []

    def feed(self, text: str) -> list[Content]:
        """Take the next piece, with control tokens spelled out, and return the events that are now certain."""
        check_text("text", text)
        if not self._parser:
            raise EchodraftError("This reply has finished. Make a new parser.")
        self._events += (events := self._parser.feed(text))
        return events

    def finish(self) -> Reply:
        """Return the whole reply, with any text that was still held back, and without a call that was cut off."""
        self._events += self._parser.finish(cut_off=True) if self._parser else []
        self._parser = None
        return reply_of(self._events)
