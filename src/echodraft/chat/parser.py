"""Telling reasoning and tool calls from the text of a model's output, however the output is cut into chunks."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

from echodraft.chat.events import CallArguments, CallStart, Content, Reasoning, Text
from echodraft.chat.request import Tools
from echodraft.chat.text import unfinished_from

_OPENERS = ("<tool_call>", "[TOOL_CALLS]")
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_THINK, _THOUGHT = "<think>", "</think>"
_FENCE = "```json"
_WRAPPING = re.compile(r"(?:\s|[;,]|</?tool_call>|\[TOOL_CALLS\]|```(?:json)?)*")


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON


class Parser:
    """`prompt` is the prompt's end, since some templates open the reasoning themselves."""

    def __init__(self, tools: Tools, prompt: str) -> None:
        names = {function["name"] for function in tools.callable()}
        self.markers = [_THINK, _THOUGHT, *((*_OPENERS, "</tool_call>") if names else ())]
        self._calls = _CallParser(names)
        self._most_calls = None if tools.parallel else 1
        self._part = "reasoning" if prompt.rstrip().endswith(_THINK) else "start"
        self._held = ""
        self._trims = False  # the white space that follows a marker

    def feed(self, text: str) -> list[Content]:
        self._held += text
        events: list[Content] = []
        if self._part == "start":
            if (opening := self._held.lstrip()).startswith(_THINK):
                self._part, self._held, self._trims = "reasoning", opening[len(_THINK) :], True
            elif not _THINK.startswith(opening):
                self._part = "answer"
        if self._part == "reasoning":
            thought, closed, _ = self._trimmed().partition(_THOUGHT)
            sure = (thought if closed else thought[: unfinished_from(thought, _THOUGHT)]).rstrip()
            self._held = self._held[len(thought + closed if closed else sure) :]
            events += [Reasoning(sure)] if sure else []
            if closed:
                self._part, self._trims = "answer", True
        if self._part == "answer":
            answer, self._held = self._calls.add(self._trimmed()), ""
            events += [Text(answer)] if answer else []
        return events

    def finish(self) -> list[Content]:
        if self._part == "reasoning":
            return [Reasoning(self._held.rstrip())] if self._held.strip() else []
        passed = self._calls.add(self._held)
        rest, calls = self._calls.finish()
        events: list[Content] = [Text(passed + rest)] if passed + rest else []
        for index, call in enumerate(calls[: self._most_calls]):
            events += [CallStart(index, call.name), CallArguments(index, call.arguments)]
        return events

    def _trimmed(self) -> str:
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held
        return self._held


class _CallParser:
    """Passes text through until a call may have begun, and then holds the rest to the end."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._started = False  # some text has been passed through
        self._calling = False

    def add(self, text: str) -> str:
        """Return the text that is certainly not part of a call."""
        if not self._names:
            return text
        self._held += text
        opening = self._held.lstrip()
        if not self._started and (opening.startswith(("{", "[", _FENCE)) or _FENCE.startswith(opening)):
            return ""  # Llama 3's calls are bare JSON
        if self._calling:
            return ""
        found = _OPENER.search(self._held)
        self._calling = found is not None
        end = found.start() if found else min(unfinished_from(self._held, opener) for opener in _OPENERS)
        safe = self._held[:end].rstrip()
        self._held = self._held[len(safe) :]
        self._started |= bool(safe)
        return safe

    def finish(self) -> tuple[str, list[Call]]:
        """Return the rest of the text and the calls. What does not parse as calls is text."""
        starts = [0] if self._calling or not self._started else []
        if opener := _OPENER.search(self._held):
            starts.append(opener.start())
        for start in starts:
            calls, rest = self._parse(self._held[start:])
            if calls:
                return self._held[:start].rstrip() + rest, calls
        return self._held, []

    def _parse(self, text: str) -> tuple[list[Call], str]:
        calls: list[Call] = []
        decoder, at = json.JSONDecoder(), 0
        while (at := _WRAPPING.match(text, at).end()) < len(text):  # type: ignore[union-attr]  # it matches even nothing
            try:
                value, end = decoder.raw_decode(text, at)
                calls += [self._call(item) for item in (value if isinstance(value, list) else [value])]
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                break
            at = end
        return calls, text[at:]

    def _call(self, value: dict[str, object]) -> Call:
        name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or name not in self._names or not isinstance(arguments, dict):
            raise ValueError(name)
        return Call(name, json.dumps(arguments, ensure_ascii=False))
