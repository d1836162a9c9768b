"""A conversation with a short label in place of each text, which shows what a template leaves out."""

import re

from echodraft.chat.templates.repairs import Conversation, with_function

_LABEL = re.compile(r"echodraft\d+x")
_AS_PYTHON = re.compile(r"'(key|text|thinking)': 'echodraft")  # a template printed a dict or a list as it is


class Outline:
    def __init__(self, conversation: Conversation) -> None:
        self._places: dict[str, str] = {}  # by label
        self._turns: dict[str, int] = {}  # the index of the message that a label is the content of
        tools = [with_function(tool, name=self._label("the tools")) for tool in conversation.tools]
        messages = []
        for index, message in enumerate(conversation.messages):
            place = f"messages[{index}], whose role is {message['role']!r:.40}"
            outline = message | {"content": self._label(place) if message["content"] else ""}
            self._turns[outline["content"]] = index
            if "tool_calls" in message:
                outline["tool_calls"] = [
                    with_function(call, arguments={"key": self._label(f"a call in messages[{index}]")})
                    for call in message["tool_calls"]
                ]
            messages.append(outline)
        self.conversation = Conversation(messages, tools)

    def missing_from(self, rendering: str) -> list[str]:
        """Name the parts of the conversation that a rendering of this outline does not show."""
        shown = set(_LABEL.findall(rendering))
        return [place for label, place in self._places.items() if label not in shown]

    def is_in_order(self, rendering: str) -> bool:
        """Gemma 4's template, for one, puts what was said beside a call after its result, and ends the turn there."""
        shown = dict.fromkeys(_LABEL.findall(rendering))
        turns = [self._turns[label] for label in shown if label in self._turns]
        return turns == sorted(turns)

    def _label(self, place: str) -> str:
        label = f"echodraft{len(self._places)}x"
        self._places[label] = place
        return label


def is_garbled(rendering: str) -> bool:
    return bool(_AS_PYTHON.search(rendering))


def through_last_label(rendering: str) -> str:
    """Cut off what follows the last message's text: the opening of an answer need not be spelled as history is."""
    return rendering[: max((found.end() for found in _LABEL.finditer(rendering)), default=0)]
