"""The official clients and agent libraries, over real HTTP, on a scripted model that writes each family's format."""

import json
import time

import agents
import anthropic
import httpx
import openai
import pydantic_ai
import pytest
from families import FORMATS, SAVE, TOOL, Actor, call_in
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from stage import BODY, FLAT_TOOL, staged

from echodraft.server import exchange

HELLO = [{"role": "user", "content": "Save it."}]
WANTED = {"body": BODY, "copies": 2}
ANTHROPIC = {"model": "m", "max_tokens": 900, "messages": HELLO, "tools": [{"name": "save", "input_schema": SAVE}]}


@pytest.fixture(scope="module", params=FORMATS)
def stage(request):
    yield from staged(request.param)


@pytest.fixture(scope="module")
def hermes():
    yield from staged("hermes", origins=["https://app.example"])


@pytest.fixture(scope="module")
def paced():
    yield from staged("hermes", pace=True)


def check_chat(stage):
    stage.will_call(2)
    request = {"model": "m", "messages": HELLO, "tools": [TOOL]}
    with stage.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, stage.openai.chat.completions.create(**request).choices):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Let me see.")
        assert (call.function.name, json.loads(call.function.arguments), choice.message.content or "") == (
            "save",
            WANTED,
            "",
        )


def check_responses(stage):
    stage.will_call(2)
    request = {"model": "m", "input": "Save it.", "tools": [FLAT_TOOL]}
    with stage.openai.responses.stream(**request) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert json.loads("".join(pieces)) == WANTED
    for response in (streamed, stage.openai.responses.create(**request)):
        thought, call = response.output
        assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("Let me see.", "save", WANTED)
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def check_messages(stage):
    stage.will_call(2)
    with stage.anthropic.messages.stream(**ANTHROPIC) as stream:
        streamed = stream.get_final_message()
    counted = stage.anthropic.messages.count_tokens(**{key: ANTHROPIC[key] for key in ("model", "messages", "tools")})
    for message in (streamed, stage.anthropic.messages.create(**ANTHROPIC)):
        thought, call = message.content
        assert (thought.thinking, call.name, call.input, message.stop_reason) == (
            "Let me see.",
            "save",
            WANTED,
            "tool_use",
        )
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted.input_tokens


@pytest.mark.parametrize("check", [check_chat, check_responses, check_messages])
def test_each_protocol_gives_reasoning_and_a_call_whole_and_streamed(stage, check):
    check(stage)


@pytest.mark.parametrize("check", [check_responses, check_messages])
def test_they_do_so_when_paced(paced, check):
    check(paced)


def test_the_agents_sdk_runs_a_tool_and_goes_on(stage):
    saved = []

    @agents.function_tool
    def save(body: str, copies: int) -> str:
        saved.append({"body": body, "copies": copies})
        return "receipt 42"

    stage.will_call_and_answer()
    model = agents.OpenAIResponsesModel("m", openai.AsyncOpenAI(base_url=f"{stage.url}/v1", api_key="key"))
    agent = agents.Agent(name="clerk", instructions="Be brief.", model=model, tools=[save])
    result = agents.Runner.run_sync(agent, "Save it.", run_config=agents.RunConfig(tracing_disabled=True))
    assert (result.final_output, saved) == ("Saved.", [WANTED])
    assert all(text in stage.actor.prompts[-1] for text in ("Be brief.", "Let me see.", "líne two", "receipt 42"))


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai_runs_a_tool_and_goes_on(hermes, kind):
    is_anthropic, saved = kind is AnthropicModel, []
    provider = (
        AnthropicProvider(base_url=hermes.url, api_key="key")
        if is_anthropic
        else OpenAIProvider(f"{hermes.url}/v1", "key")
    )
    agent = pydantic_ai.Agent(kind("m", provider=provider))

    @agent.tool_plain
    def save(body: str, copies: int) -> str:
        saved.append({"body": body, "copies": copies})
        return "receipt 42"

    hermes.will_call_and_answer()
    assert (agent.run_sync("Save it.").output, saved) == ("Saved.", [WANTED])
    assert "receipt 42" in hermes.actor.prompts[-1]


def test_a_call_that_is_cut_off_is_not_returned(hermes):
    hermes.will_call(4)
    choice = hermes.openai.chat.completions.create(model="m", messages=HELLO, tools=[TOOL], max_tokens=100).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    message = hermes.anthropic.messages.create(**ANTHROPIC | {"max_tokens": 100})
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["thinking"])
    events = list(
        hermes.openai.responses.create(model="m", input="Go.", tools=[FLAT_TOOL], max_output_tokens=100, stream=True)
    )
    closed = [(event.item.type, event.item.status) for event in events if event.type == "response.output_item.done"]
    assert closed == [("reasoning", "completed"), ("function_call", "incomplete")]
    assert (events[-1].type, len(events[-1].response.output)) == ("response.incomplete", 1)


def test_codexs_free_text_and_namespaced_tools(hermes):
    tools = [
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {"type": "namespace", "name": "notes", "description": "", "tools": [FLAT_TOOL]},
        {"type": "web_search"},
    ]
    written = '<tool_call>{"name": "patch", "arguments": {"input": "+a"}}</tool_call>'
    hermes.actor.answers = [written + call_in("hermes", BODY).replace("save", "notes__save"), "Done."]
    options = {
        "model": "m",
        "tools": tools,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low"},
    }
    patch, save = hermes.openai.responses.create(input="Go.", **options).output
    assert (patch.type, patch.input, save.name, save.namespace) == ("custom_tool_call", "+a", "save", "notes")
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in (patch, save)]
    assert hermes.openai.responses.create(input=[*HELLO, patch, save, *results], **options).output_text == "Done."
    assert hermes.actor.prompts[-1].endswith("low\x01")


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_a_deferred_tool_is_shown_and_called_only_once_a_search_has_found_it(hermes, protocol):
    def ask(result):
        hermes.will_call()
        if protocol == "chat":
            functions = [{"name": "search"}, TOOL["function"] | {"defer_loading": True}]
            tools = [{"type": "function", "function": function} for function in functions]
            turn = {"role": "tool", "tool_call_id": "1", "content": result}
            reply = hermes.openai.chat.completions.create(model="m", messages=[*HELLO, turn], tools=tools)
            return reply.choices[0].finish_reason == "tool_calls", hermes.actor.prompts[-1]
        tools = [{"name": "search", "input_schema": {}}, ANTHROPIC["tools"][0] | {"defer_loading": True}]
        turn = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]}
        reply = hermes.anthropic.messages.create(**ANTHROPIC | {"messages": [*HELLO, turn], "tools": tools})
        return reply.stop_reason == "tool_use", hermes.actor.prompts[-1]

    reference = {"type": "tool_reference", "tool_name": "save"}
    (called_unseen, before), (called, after) = ask("nothing"), ask([reference] * 2)
    assert (called_unseen, "copies" in before) == (False, False)
    assert (called, after.count("maximum")) == (True, 1)
    assert after.startswith(before.partition("nothing")[0])
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="'other'"):
        ask([reference | {"tool_name": "other"}])


def test_a_template_gets_a_functions_description_before_its_parameters(hermes):
    hermes.actor.answers = ["Done."]
    hermes.openai.chat.completions.create(model="m", messages=HELLO, tools=[TOOL])
    assert json.dumps(TOOL) in hermes.actor.prompts[-1]


def test_a_stream_is_never_silent(hermes, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(
        Actor, "__call__", lambda self, history, call=Actor.__call__: time.sleep(0.3) or call(self, history)
    )
    hermes.actor.answers = [""]
    with httpx.stream(
        "POST", f"{hermes.url}/v1/messages", json=ANTHROPIC | {"stream": True}, headers={"x-api-key": "key"}
    ) as reply:
        assert list(reply.iter_lines()).count("event: ping") > 1


def test_each_protocol_has_its_own_errors_and_unknown_routes_list_the_known(hermes):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        hermes.anthropic.with_options(api_key="other").messages.create(**ANTHROPIC)
    assert refused.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.BadRequestError, match="'image'"):
        hermes.anthropic.messages.create(**ANTHROPIC | {"messages": [{"role": "user", "content": [{"type": "image"}]}]})
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        hermes.openai.responses.create(model="m", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError, match=r"--embedding-model NAME.*POST /v1/messages"):
        hermes.openai.embeddings.create(model="m", input="Hi")
    error = httpx.post(
        f"{hermes.url}/infill", json={"input_prefix": "a", "input_suffix": "b"}, headers={"x-api-key": "key"}
    ).json()["error"]
    assert error["code"] == 400 and "no fill-in-the-middle tokens" in error["message"]


def test_only_allowed_origins_may_call_from_a_browser(hermes):
    def allowed(origin):
        asking = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        return httpx.options(f"{hermes.url}/v1/messages", headers=asking).headers.get("access-control-allow-origin")

    assert [allowed("https://app.example"), allowed("https://other.example")] == ["https://app.example", None]
