"""Learning from a chat template which white space its model writes around the markers of its reasoning.

A model whose reasoning is closed in any other way may not see that it has ended, and then writes nonsense.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.chat.templates.messages import Message
from echodraft.config.request import thinking_variables
from echodraft.util.errors import EchodraftError

_THOUGHT, _ANSWER = "SampleThought", "SampleAnswer"
_QUESTION = {"role": "user", "content": "SampleQuestion"}
_REPLY = {"role": "assistant", "content": _ANSWER, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}


class ReasoningSpacing(NamedTuple):
    """Each of these is white space."""

    after_opener: str = ""
    before_closer: str = ""
    after_closer: str = ""
    empty: str = ""  # between the two markers, if there is no thought


# Most templates that show nothing of <think> are those of DeepSeek-R1's descendants, which write it so.
_ON_OWN_LINES = ReasoningSpacing("\n", "\n", "", "\n\n")


def reasoning_spacing(template: ChatTemplate, opener: str, closer: str) -> ReasoningSpacing:
    """Go by how the template writes an earlier thought or, if it drops those, by how it writes an empty one."""
    opening, closing = re.escape(opener), re.escape(closer)
    with_reply = _rendered(template, [_QUESTION, _REPLY], thinks=True)
    thinking = _rendered(template, [_QUESTION], thinks=True)
    not_thinking = _rendered(template, [_QUESTION], thinks=False)
    full = re.search(rf"{opening}(\s*){_THOUGHT}(\s*){closing}(\s*)", with_reply)
    empty = re.search(rf"{opening}(\s*){closing}(\s*)\Z", not_thinking)
    if full:
        return ReasoningSpacing(full[1], full[2], full[3], empty[1] if empty else full[1] + full[2])
    if empty:
        on_own_lines = "\n" in empty[1] or thinking.endswith(f"{opener}\n")
        margin = "\n" if on_own_lines else ""
        return ReasoningSpacing(margin, margin, empty[2], empty[1])
    # Some show the two markers in their instructions or in earlier turns, and some open with no line end.
    has_no_margins = opener + closer in thinking + with_reply or thinking.endswith(opener)
    return _ON_OWN_LINES if opener == "<think>" and not has_no_margins else ReasoningSpacing()


def _rendered(template: ChatTemplate, messages: Sequence[Message], *, thinks: bool) -> str:
    continues = messages[-1]["role"] == "assistant"
    try:
        return template.render(messages, variables=thinking_variables(thinks), continues=continues).text
    except EchodraftError:  # a template that refuses this sample may still show its spelling in another
        return ""
