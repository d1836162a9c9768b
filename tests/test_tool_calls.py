import pytest

from echodraft.server.tool_calls import Call, CallParser

CALL = '{"name": "look", "arguments": {"at": "é"}}'
PARSED = Call("look", '{"at": "é"}')


@pytest.mark.parametrize("size", [1, 3, 32, 999])
@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (f"Sure. \n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Sure.", [PARSED, PARSED]),
        (f"<tool_call>[{CALL}]</tool_call>", "", [PARSED]),
        (f"[TOOL_CALLS] [{CALL}]", "", [PARSED]),
        (f" {CALL.replace('arguments', 'parameters')}", "", [PARSED]),
        (f"```json\n{CALL}\n```", "", [PARSED]),
        (f"[1] first <tool_call>{CALL}", "[1] first", [PARSED]),
        *(
            (text, text, [])
            for text in ("a < b <tool_cal ", f"Say {CALL}", "<tool_call>{oops", '{"name": "other"}', "[]")
        ),
    ],
)
def test_the_result_does_not_depend_on_the_chunks(size, output, text, calls):
    parser = CallParser({"look"})
    passed = "".join(parser.add(output[at : at + size]) for at in range(0, len(output), size))
    rest, found = parser.finish()
    assert (passed + rest, found) == (text, calls)
