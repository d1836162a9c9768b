"""The chat layer: from a model's tokens to events."""

import pytest
from scripted import END, OTHER_END, ByteTokenizer, Rig, knowing, says

from echodraft.chat.events import CallArguments, CallStart, Reasoning
from echodraft.chat.request import Tools

TOOLS = Tools([{"type": "function", "function": {"name": "look"}}])
CALL = '{"name": "look", "arguments": {"at": "é"}}'
PARSED = [CallStart(0, "look"), CallArguments(0, '{"at": "é"}')]
SECOND = [CallStart(1, "look"), CallArguments(1, '{"at": "é"}')]


def tokens_of(text):
    """[TOOL_CALLS] is a control token, as in Mistral's vocabularies, so it adds no text of its own."""
    return [OTHER_END if byte == 0 else byte for byte in text.replace("[TOOL_CALLS]", "\0").encode()]


@pytest.mark.parametrize("drafted", [0, 2, 32])
@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        (f"Sure. \n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "", "Sure.", PARSED + SECOND),
        (f"<tool_call>[{CALL}]</tool_call>", "", "", PARSED),
        (f"I will look.[TOOL_CALLS] [{CALL}]", "", "I will look.", PARSED),
        (f" {CALL.replace('arguments', 'parameters')}", "", "", PARSED),
        (f"```json\n{CALL}\n```", "", "", PARSED),
        (f"[1] first <tool_call>{CALL}", "", "[1] first", PARSED),
        (f"<think>\nNot <tool_call>{CALL}\n</think>\n\nNo.", f"Not <tool_call>{CALL}", "No.", []),
        *(
            (text, "", text, [])
            for text in ("a < b <tool_cal ", f"Say {CALL}", "<tool_call>{oops", '{"name": "a"}', "[]", "<thin")
        ),
    ],
)
def test_events_do_not_depend_on_how_passes_fall(drafted, output, reasoning, text, calls, monkeypatch):
    monkeypatch.setattr(ByteTokenizer, "names", (*ByteTokenizer.names[:-1], "[TOOL_CALLS]"))
    answer = [*tokens_of(output), END]
    rig = Rig(says(b"Hi", answer))
    assert rig.run(b"Hi", knowing(answer, drafted), tools=TOOLS, parsed=True).text == text
    assert "".join(event.text for event in rig.events if isinstance(event, Reasoning)) == reasoning
    assert [event for event in rig.events if isinstance(event, CallStart | CallArguments)] == calls
    assert rig.events[-1].called == bool(calls)
