"""A whole reply, gathered from events, and the public parser that makes one from a model's text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from echodraft.chat.events import Content, Event, Reasoning, Text, calls_in
from echodraft.chat.events import ToolCall as ToolCall
from echodraft.chat.formats import named_format
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.templates.messages import Tool, function_of
from echodraft.util.errors import EchodraftError, check_text


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str
    tool_calls: list[ToolCall]  # whole ones only


def reply_of(events: Iterable[Event]) -> Reply:
    events = list(events)
    content = "".join(event.text for event in events if isinstance(event, Text))
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    return Reply(content, reasoning, calls_in(events))


class ReplyParser:
    """Splits a model's output into text, reasoning and tool calls, as it streams.

    `tools` are in OpenAI's form, and no others can be called. `prompt` is the prompt's last few hundred
    characters, since a template may have opened the reasoning there.

    >>> parser = echodraft.ReplyParser("hermes")
    >>> events = parser.feed("<think>Easy.</think>Four.")
    >>> parser.finish().reasoning
    'Easy.'
    """

    def __init__(self, format: str, tools: Sequence[Tool] | None = (), prompt: str = "") -> None:
        check_text("prompt", prompt)
        for tool in tools or ():
            function_of(tool)
        self._parser: Parser | None = Parser(named_format(format), tools or (), prompt)
        self._events: list[Content] = []

    def feed(self, text: str) -> list[Content]:
        """Take the next piece, with control tokens spelled out, and return the events that are now certain."""
        check_text("text", text)
        if not self._parser:
            raise EchodraftError("This reply has finished. Make a new parser.")
        events = self._parser.feed(text)
        self._events += events
        return events

    def finish(self) -> Reply:
        """Return the whole reply, with any text that was still held back, and without a call that was cut off."""
        if self._parser:
            self._events += self._parser.finish(None)
        self._parser = None
        return reply_of(self._events)
