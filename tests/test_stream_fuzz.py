"""The official SDKs' stream helpers, on seeded hostile outputs. FUZZ_SCALE=100 makes it a hundred times as long."""

import json
import os
import random
from contextlib import suppress

import openai
import pytest
from families import FORMATS, SAVE, TOOL
from hostile_outputs import hostile_output
from stage import FLAT_TOOL, HELLO, staged

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}


@pytest.fixture(params=FORMATS)
def stage(request):
    yield from staged(request.param)


def through_chat(stage, limit, strict):
    tool = {"type": "function", "function": TOOL["function"] | {"strict": strict}}
    with stage.openai.chat.completions.stream(**GREEDY, messages=HELLO, tools=[tool], max_tokens=limit) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    calls = []
    for call in message.tool_calls or ():
        with suppress(ValueError):  # this protocol has no other sign of a broken call
            calls.append(json.loads(call.function.arguments))
    return message.content or "", calls


def through_responses(stage, limit, strict):
    tools = [FLAT_TOOL | {"strict": strict}]
    with stage.openai.responses.stream(**GREEDY, input=HELLO, tools=tools, max_output_tokens=limit) as stream:
        events = list(stream)
    kinds, response = [event.type for event in events], events[-1].response
    assert kinds.count("response.output_item.added") == kinds.count("response.output_item.done")
    return response.output_text, [
        json.loads(item.arguments) for item in response.output if item.type == "function_call"
    ]


def through_messages(stage, limit, strict):
    tools = [{"name": "save", "input_schema": SAVE, "strict": strict}]
    with stage.anthropic.messages.stream(**GREEDY, messages=HELLO, tools=tools, max_tokens=limit) as stream:
        kinds, blocks = [event.type for event in stream], stream.get_final_message().content
    assert kinds.count("content_block_start") == kinds.count("content_block_stop")
    text = "".join(block.text for block in blocks if block.type == "text")
    return text, [block.input for block in blocks if block.type == "tool_use"]


def test_each_helper_accepts_the_stream_and_all_find_the_same_text_and_calls(stage):
    choose = random.Random(stage.format)
    for _ in range(SCALE):
        output, strict = hostile_output(stage.format, choose), choose.random() < 0.4
        limit = choose.choice([600, 600, choose.randint(16, 200)])
        stage.actor.answers = [output] * 3
        found = [through(stage, limit, strict) for through in (through_responses, through_messages)]
        with suppress(openai.LengthFinishReasonError):  # by design, for any cut answer with a strict tool
            found.append(through_chat(stage, limit, strict))
        assert found[1:] == found[:-1], (output, limit, strict)


@pytest.mark.parametrize("stage", ["hermes", "llama", "granite"], indirect=True)
def test_a_malformed_call_that_no_grammar_holds_is_only_text_if_the_tool_is_strict(stage):
    broken = '{"id":1,"name":"save","arguments":{"body":oops,"copies":1}}'
    stage.actor.answers = [broken, broken.replace("oops", '"a"')]
    assert [through_chat(stage, 99, True) for _ in range(2)] == [(broken, []), ("", [{"body": "a", "copies": 1}])]
