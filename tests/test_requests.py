"""Requests that the official SDKs and agents send, and what the model is given for each."""

import json

import pytest
from families import TOOL, call_in, thought_in
from sdk_types import CHAT, COMPLETIONS, MESSAGES, RESPONSES, streamed, whole
from stage import ASKING, FLAT_TOOL, HELLO, TOOLS, staged

IMAGE = "iVBORw0KGgoAAAANSUhEUg=="
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Code 4417."}}
CODE = [{"type": "text", "text": "Code 4417."}]
FOUND = {"type": "search_result", "source": "notes", "title": "Gate", "content": CODE}
CALL = {"id": "c1", "type": "function", "function": {"name": "gauge", "arguments": '{"code": 4417}'}}
SPACE = {"type": "namespace", "name": "notes", "description": "", "tools": [FLAT_TOOL]}


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes")


@pytest.fixture(scope="module")
def small():
    yield from staged("hermes", n_ctx=512)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def with_result(route, parts):
    return {
        CHAT: {"messages": [*HELLO, {"role": "tool", "tool_call_id": "c1", "content": parts}]},
        RESPONSES: {
            "input": [*HELLO, {"type": "function_call_output", "call_id": "c1", "name": None, "output": parts}]
        },
        MESSAGES: {"messages": user({"type": "tool_result", "tool_use_id": "c1", "content": parts})},
    }[route]


def cached_of(reply):
    usage = whole(reply)["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (MESSAGES, {"messages": user(DOCUMENT)}),
        (MESSAGES, {"messages": user({"type": "document", "source": {"type": "content", "content": CODE}})}),
        (MESSAGES, {"messages": user(FOUND), "diagnostics": {}, "thinking": {"type": "between_tools"}}),
        (MESSAGES, with_result(MESSAGES, [DOCUMENT])),
        (MESSAGES, with_result(MESSAGES, [FOUND])),
        (RESPONSES, with_result(RESPONSES, "Code 4417.") | {"context_management": [{"type": "compaction"}]}),
        (RESPONSES, {"input": [{"type": "web_search_call", "action": {"type": "search", "query": "4417"}}, *HELLO]}),
        (CHAT, {"messages": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "Not 4417."}]}, *HELLO]}),
        (CHAT, {"messages": [{"role": "assistant", "refusal": "Not 4417."}, *HELLO], "verbosity": "low"}),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL]}]}),
        (CHAT, {"messages": [{"role": "assistant", "function_call": CALL["function"]}]}),
        (CHAT, {"messages": [*HELLO, {"role": "function", "name": "gauge", "content": "4417"}]}),
    ],
)
def test_text_reaches_the_model_from_any_kind_of_part(stage, route, body):
    whole(stage.ask(route, **body))
    assert "4417" in stage.prompt


@pytest.mark.parametrize(
    ("route", "image"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}}),
        (RESPONSES, {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE}"}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}}),
    ],
)
def test_the_model_is_told_of_an_image_from_a_tool_and_a_users_is_refused(stage, route, image):
    whole(stage.ask(route, **with_result(route, [image])))
    assert "an image here, which you cannot see" in stage.prompt and IMAGE not in stage.prompt
    refused = stage.ask(route, **{"input" if route == RESPONSES else "messages": user(image)})
    assert (refused.status_code, image["type"] in refused.text) == (400, True)


@pytest.mark.parametrize("route", ASKING)
@pytest.mark.parametrize("own_part", [True, False])
def test_a_billing_line_does_not_defeat_the_prompt_cache(stage, route, own_part):
    for code in (11111, 22222):
        texts = [f"x-anthropic-billing-header: cc_version=2.1.200.a1b; cc_entrypoint=cli; cch={code};", "Be brief."]
        system = [{"type": "text", "text": text} for text in texts] if own_part else "\n".join(texts)
        history = [{"role": "system", "content": system}, *HELLO]
        body = {CHAT: {"messages": history}, RESPONSES: {"input": history}, MESSAGES: {"system": system}}[route]
        cached = cached_of(stage.ask(route, **body))
    assert cached == len(stage.prompt) - 1
    assert '"content": "Be brief."' in stage.prompt


@pytest.mark.parametrize("route", ASKING)
def test_without_cache_prompt_a_request_neither_reads_the_cache_nor_stays_in_it(stage, route):
    def cached(text, **more):
        history = [{"role": "user", "content": f"{route} {text * 200}"}]
        return cached_of(stage.ask(route, **{"input" if route == RESPONSES else "messages": history}, **more))

    assert [cached("a") < 200, cached("a") > 200, cached("a", cache_prompt=False)] == [True, True, 0]
    assert [cached("b", cache_prompt=False), cached("b") < 200] == [0, True]


@pytest.mark.parametrize(
    ("route", "body"), [(MESSAGES, {"max_tokens": 0}), (RESPONSES, {"prompt_cache_options": {"prewarm": True}})]
)
def test_a_prompt_can_be_cached_without_an_answer(stage, route, body):
    stage.ask(CHAT, messages=[{"role": "system", "content": "Other."}, *HELLO])
    reply = whole(stage.ask(route, **body))
    assert (reply.get("content", reply.get("output")), reply["usage"]["output_tokens"]) == ([], 0)
    assert cached_of(stage.ask(route)) == len(stage.prompt) - 1


def test_a_tool_that_the_vendor_runs_is_not_offered_and_one_that_the_client_runs_is(stage):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "bash_20250124", "name": "bash"}]
    whole(stage.ask(MESSAGES, tools=tools))
    assert "web_search" not in stage.prompt and '"command"' in stage.prompt


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(stage, route):
    weed, water = (
        {"type": "function", **({"function": {"name": name}} if route == CHAT else {"name": name})}
        for name in ("weed", "water")
    )
    allowed = {"mode": "required", "tools": [water]}
    choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if route == CHAT else allowed)}
    answer = '<tool_call>\n{"name": "weed ", "arguments": {}}\n</tool_call>'
    reply = whole(stage.ask(route, answer, tools=[weed, water], tool_choice=choice))
    (call,) = reply["output"] if route == RESPONSES else reply["choices"][0]["message"]["tool_calls"]
    assert call.get("function", call)["name"] == "water" and "weed" in stage.prompt


@pytest.mark.parametrize("route", ASKING)
def test_tool_choice_none_keeps_the_prompt_and_forbids_calls(stage, route):
    stage.ask(route, tools=TOOLS[route])
    offering, none = stage.prompt, {"type": "none"} if route == MESSAGES else "none"
    reply = stage.ask(route, call_in("hermes", "a"), tools=TOOLS[route], tool_choice=none)
    assert (stage.prompt, cached_of(reply)) == (offering, len(offering) - 1)
    assert not any(sign in reply.text for sign in ("<tool_call>", '"tool_calls"', "function_call", "tool_use"))


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"tools": [SPACE], "tool_choice": {"type": "function", "name": "save"}}, "notes__save"),
        ({"tools": [SPACE], "tool_choice": {"type": "function", "name": "save", "namespace": "notes"}}, "notes__save"),
        ({"input": [{"type": "additional_tools", "role": "developer", "tools": [FLAT_TOOL]}, *HELLO]}, "save"),
    ],
)
def test_responses_calls_tools_from_namespaces_and_items(stage, body, name):
    (call,) = whole(stage.ask(RESPONSES, call_in("hermes", "a").replace("save", name), **body))["output"]
    assert (call["name"], call.get("namespace")) == ("save", "notes" if "tools" in body else None)


def test_messages_may_add_and_remove_tools(stage):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[MESSAGES][0]}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weed"}}
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "Hm.", "tool_changes": [removed]}]}
    history, tools = [summary, *HELLO, {"role": "system", "content": [added]}], [{"name": "weed", "input_schema": {}}]
    reply = whole(stage.ask(MESSAGES, call_in("hermes", "a"), messages=history, tools=tools))
    assert (reply["stop_reason"], "weed" in stage.prompt, "system" in stage.prompt) == ("tool_use", False, False)


def test_tools_in_namespaces_count_towards_the_limit(stage):
    inner = [{"type": "function", "name": f"f{number}"} for number in range(600)]
    refused = stage.ask(RESPONSES, tools=[SPACE | {"name": name, "tools": inner} for name in "ab"])
    assert "more than 1,024 tools" in refused.json()["error"]["message"]


def test_a_response_echoes_its_tools_and_gives_cache_writes_and_logprobs(stage):
    answer = thought_in("hermes", "Hm.") + "Hi there." + call_in("hermes", "a")
    body = {"tools": [FLAT_TOOL], "include": ["message.output_text.logprobs"], "instructions": "Be kind."}
    reply, events = (
        whole(stage.ask(RESPONSES, answer, **body)),
        streamed(stage.ask(RESPONSES, answer, **body, stream=True)),
    )
    assert sum(reply["usage"]["input_tokens_details"].values()) == reply["usage"]["input_tokens"]
    assert reply["usage"]["input_tokens_details"]["cache_write_tokens"] > 1
    deltas = [entry for event in events if event["type"].endswith("output_text.delta") for entry in event["logprobs"]]
    for response in (reply, events[-1]["response"]):
        assert response["tools"] == [FLAT_TOOL]
        assert response["output"][1]["content"][0]["logprobs"] == deltas
    assert "".join(entry["token"] for entry in deltas) == "Hi there."


def test_chat_has_custom_tools_and_the_older_functions(stage):
    written = '<tool_call>{"name": "patch", "arguments": {"input": "+a"}}</tool_call>'
    message = whole(stage.ask(CHAT, written, tools=[{"type": "custom", "custom": {"name": "patch"}}]))["choices"][0]
    assert message["message"]["tool_calls"][0]["custom"] == {"name": "patch", "input": "+a"}
    whole(stage.ask(CHAT, messages=[*HELLO, message["message"]]))
    assert "+a" in stage.prompt
    (choice,) = whole(stage.ask(CHAT, call_in("hermes", "a"), functions=[TOOL["function"]]))["choices"]
    events = streamed(stage.ask(CHAT, call_in("hermes", "a"), functions=[TOOL["function"]], stream=True))
    pieces = [event["choices"][0]["delta"].get("function_call", {}).get("arguments", "") for event in events]
    assert choice["finish_reason"] == events[-1]["choices"][0]["finish_reason"] == "function_call"
    assert json.loads(choice["message"]["function_call"]["arguments"]) == json.loads("".join(pieces)) != {}


def test_logprobs_of_0_give_the_sampled_token(stage):
    logprobs = whole(stage.ask(COMPLETIONS, "Hi", prompt="a\x01", logprobs=0))["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [{"H": logprobs["token_logprobs"][0]}, {"i": logprobs["token_logprobs"][1]}]


@pytest.mark.parametrize("words", [110, 300, 1500, 100_000])
def test_messages_refuses_a_long_prompt_in_anthropics_words(small, words):
    error = small.ask(MESSAGES, messages=[{"role": "user", "content": " soil" * words}]).json()["error"]
    tokens = int(error["message"].split()[4])
    assert error == {"type": "invalid_request_error", "message": f"prompt is too long: {tokens} tokens > 512 maximum"}
    assert tokens > 512


def test_messages_tells_a_full_context_from_max_tokens_and_counts_beyond_it(small):
    reasons = [whole(small.ask(MESSAGES, "a" * 600, max_tokens=limit))["stop_reason"] for limit in (9, 900)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]
    counted = small.anthropic.messages.count_tokens(model="m", messages=[{"role": "user", "content": "a" * 40_000}])
    assert counted.input_tokens == 40_000 + len(small.prompt) - len("Hello.")


def test_truncation_drops_the_oldest_items_and_keeps_the_instructions(small):
    history = [{"role": "user", "content": "soil " * 600}, {"role": "assistant", "content": "Noted."}, *HELLO]
    body = {"input": history, "instructions": "Be kind.", "max_output_tokens": 16}
    assert small.ask(RESPONSES, **body).json()["error"]["code"] == "context_length_exceeded"
    whole(small.ask(RESPONSES, **body, truncation="auto"))
    assert [text in small.prompt for text in ("Be kind.", "soil", "Noted.", "Hello.")] == [True, False, True, True]


def test_each_of_many_assistant_items_is_checked_once(small, monkeypatch):
    checked = []
    monkeypatch.setattr("echodraft.chat.templates.messages.check_text", lambda name, text: checked.append(len(text)))
    refused = small.ask(RESPONSES, input=[{"role": "assistant", "content": "a" * 800}] * 2000)
    assert (refused.json()["error"]["code"], sum(checked)) == ("context_length_exceeded", 2000 * 800)
