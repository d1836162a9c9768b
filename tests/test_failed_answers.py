"""Broken calls, spent thinking and failures, as the official SDKs see them."""

import json

import pytest
from families import Actor, call_in
from sdk_types import CHAT, MESSAGES, RESPONSES, streamed, whole
from stage import ASKING, LIMIT, TOOLS, staged

from echodraft.chat.completion import Completion
from echodraft.protocols.blocks import OutputBlocks
from echodraft.protocols.openai_chat_reply import ChatReply

GOOD = call_in("hermes", "a")
BROKEN = ['{"body":oops}}</tool_call>', '{"body": "a", "copies": 2,,', '{"body": "a', "{", '{"copies": 12']


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes")


def calling(arguments):
    return f'<tool_call>{{"name": "save", "arguments": {arguments}'


def is_json(text):
    try:
        return json.loads(text or "{}") is not None
    except ValueError:
        return False


def whole_calls(stage, route, answer, **body):
    """Return the arguments of each call that looks whole to the SDK's stream helper."""
    stage.actor.answers, body = [answer], {"model": "m", **ASKING[route], "tools": TOOLS[route], **body}
    if route == CHAT:
        with stage.openai.chat.completions.stream(**body) as stream:
            calls = stream.until_done().current_completion_snapshot.choices[0].message.tool_calls or []
        return [json.loads(call.function.arguments) for call in calls if is_json(call.function.arguments)]
    with (stage.anthropic.messages if route == MESSAGES else stage.openai.responses).stream(**body) as stream:
        events = list(stream)
    kinds = [event.type for event in events]
    if route == MESSAGES:
        assert kinds.count("content_block_start") == kinds.count("content_block_stop")
        return [block.input for block in events[-1].message.content if block.type == "tool_use"]
    assert kinds.count("response.output_item.added") == kinds.count("response.output_item.done")
    done = [event.arguments for event in events if event.type == "response.function_call_arguments.done"]
    assert done == [item.arguments for item in events[-1].response.output if item.type == "function_call"]
    return list(map(json.loads, done))


@pytest.mark.parametrize("route", ASKING)
@pytest.mark.parametrize("arguments", BROKEN)
def test_a_broken_or_cut_call_never_looks_whole(stage, route, arguments):
    answer, good = GOOD + calling(arguments), [{"body": "a", "copies": 2}]
    assert whole_calls(stage, route, answer + "!" * 9, **{LIMIT[route]: len(answer)}) == good
    assert whole_calls(stage, route, answer) == good


@pytest.mark.parametrize("arguments", BROKEN)
def test_a_broken_call_that_messages_streams_eagerly_is_closed_and_asks_for_no_tool_use(stage, arguments):
    stage.actor.answers, tools = [calling(arguments)], [TOOLS[MESSAGES][0] | {"eager_input_streaming": True}]
    with stage.anthropic.messages.stream(model="m", **ASKING[MESSAGES], tools=tools) as stream:
        events = list(stream)
    kinds, pieces = (
        [event.type for event in events],
        [each.partial_json for each in events if each.type == "input_json"],
    )
    assert kinds.count("content_block_start") == kinds.count("content_block_stop")
    assert events[-1].message.stop_reason == "end_turn" and not (pieces and is_json("".join(pieces)))


@pytest.mark.parametrize("route", ASKING)
def test_a_whole_call_may_follow_a_broken_one(stage, route):
    assert whole_calls(stage, route, calling(BROKEN[0]) + GOOD) == [{"body": "a", "copies": 2}]


@pytest.mark.parametrize("number", ["1e999", "-1E+999", "9" * 400], ids=len)
def test_a_number_that_no_double_holds_leaves_messages_valid_json(stage, number):
    answer = calling(f'{{"copies": {number}}}}}</tool_call>')
    assert whole(stage.ask(MESSAGES, answer, tools=TOOLS[MESSAGES]))["content"][0]["input"] == {"copies": number}


def error_of(reply, stream):
    if not stream:
        return reply.json()["error"]["message"]
    last = streamed(reply)[-1]
    return last.get("response", last)["error"]["message"]


@pytest.mark.parametrize("route", ASKING)
@pytest.mark.parametrize(("stream", "headers"), [(False, {}), (True, {}), (True, {"Via": "1.1 proxy"})])
@pytest.mark.parametrize("place", ["model", "parser", "reply"])
def test_any_exception_ends_its_request_with_an_error(stage, monkeypatch, route, stream, headers, place):
    def fail(*_):
        raise OverflowError("a secret of the prompt")

    replying = (ChatReply, "envelope") if route == CHAT else (OutputBlocks, "changes")
    with monkeypatch.context() as patch:
        patch.setattr(*{"model": (Actor, "__call__"), "parser": (Completion, "read"), "reply": replying}[place], fail)
        reply = stage.ask(route, headers=headers, stream=stream)
    assert (reply.status_code, error_of(reply, stream)) == (
        200 if stream else 500,
        "The server failed on this request.",
    )
    stage.actor.answers = ["Hi."] * 2  # the failed request may still be on its way to the model, and take one
    assert "Hi." in stage.http.post(route, json=ASKING[route]).text


@pytest.mark.parametrize("route", ASKING)
@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_breaks_its_schema_is_an_error_that_names_the_keyword(stage, route, stream):
    form = {"type": "json_schema", "schema": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}}
    body = {
        CHAT: {"response_format": form},
        RESPONSES: {"text": {"format": form}},
        MESSAGES: {"output_config": {"format": form}},
    }[route]
    assert "'uniqueItems'" in error_of(stage.ask(route, "[1,1]", **body, stream=stream), stream)
    assert "[1,2]" in stage.ask(route, "[1,2]", **body).text


def thinks_until_stopped(self, history, call=Actor.__call__):
    written = bytes(history).partition(b"\x01")[2].decode()
    if "</think>" in written:
        self.answer = [*(written.partition("</think>")[0] + "</think>Spring.").encode(), 256]
    return call(self, history)


@pytest.mark.parametrize(
    ("route", "body", "length"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 30}}, 30),
        (CHAT, {"reasoning_budget_tokens": 20}, 20),
        (CHAT, {"thinking_budget_tokens": 60}, 60),
        (RESPONSES, {"thinking_budget_tokens": 20}, 20),
        (CHAT, {"reasoning_budget_tokens": -1}, 40),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, 40),
        (RESPONSES, {}, 40),
    ],
)
def test_thinking_is_closed_when_the_requests_budget_or_the_servers_is_spent(
    budgeted, monkeypatch, route, body, length
):
    monkeypatch.setattr(Actor, "__call__", thinks_until_stopped)
    reply = budgeted.ask(route, "<think>" + "~" * 500, **body, draft=False)
    assert (reply.text.count("~"), '"Spring."' in reply.text) == (length, True)


@pytest.fixture(scope="module")
def budgeted():
    yield from staged("hermes", reasoning_budget=40)
