"""llama-server's request fields, those of other servers, and what each protocol does about thinking."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest
import tiny_families
from families import TOOL, Actor, call_in, serving_in_process, thought_in
from llama_sources import llama_sources
from scripted import END, ScriptedBackend, runtime_on
from sdk_types import CHAT, COMPLETIONS, MESSAGES, RESPONSES, whole
from stage import HELLO, Stage, staged
from test_context import write_adapter

from echodraft.config.engine import EngineConfig
from echodraft.engine.loading import load_runtime
from echodraft.protocols.llama_server import NativeChatBody, NativeCompletionBody
from echodraft.protocols.openai_chat import ChatBody
from echodraft.protocols.openai_completions import CompletionBody

THOUGHT = thought_in("hermes", "Hm.")
SHOWS_VARIABLES = "{{ messages | tojson }}{{ documents | tojson if documents }} thinks={{ enable_thinking }}\x01"


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes")


@contextmanager
def stage_with(template, **settings):
    actor = Actor()
    runtime = runtime_on(ScriptedBackend(actor), chat_template=template, chat_format="hermes")
    with serving_in_process(runtime, **settings) as url:
        stage = Stage("hermes", actor, url)
        with stage.http:
            yield stage


def choice_of(response):
    assert response.is_success, response.text
    return response.json()["choices"][0]


@pytest.mark.parametrize("kind", [ChatBody, NativeChatBody, CompletionBody, NativeCompletionBody])
def test_every_field_in_llama_servers_source_is_known(kind):
    (source,) = llama_sources(r"tools/server/server-schema\.cpp").values()
    fields = source.decode().partition("task_params eval_llama_cmpl_schema")[0]
    names = set(re.findall(r'(?:add\(\(new field_\w+|add_alias)\("([\w.]+)"', fields))
    assert len(names) > 60
    assert names - kind.model_fields.keys() - kind.ignored - kind.unsupported.keys() == set()


@pytest.mark.parametrize("route", [CHAT, "/chat/completions"])
@pytest.mark.parametrize(
    ("fields", "answer", "content"),
    [
        ({"n_predict": 3, "max_tokens": 9}, "Quite so.", "Qui"),
        ({"n_predict": 0}, "Quite so.", ""),
        ({"t_max_predict_ms": 1e-6, "draft": False}, "One.\nTwo.\nThree.", "One.\n"),
        ({"reasoning_format": "none"}, THOUGHT + "Yes.", "<think>Hm.</think>Yes."),
        ({"reasoning_format": "none", "include_reasoning": False}, THOUGHT + "Yes.", "Yes."),
        ({"reasoning_format": "none", "stop": "m."}, THOUGHT + "Yes.", "<think>H</think>"),
        ({"stop": "m."}, THOUGHT + "Yes.", "Yes."),
        ({"reasoning_format": "deepseek"}, THOUGHT + "Yes.", "Yes."),
        ({"parse_tool_calls": False, "tools": [TOOL]}, call_in("hermes", "a"), call_in("hermes", "a")),
        ({"parse_tool_calls": True, "lora": [], "speculative.n_max": 4, "grammar_lazy": True}, "Yes.", "Yes."),
        ({"mirostat": 2, "top_k": -9, "min_p": -1, "dry_base": 0, "sse_ping_interval": -1}, "Yes.", "Yes."),
    ],
)
def test_chat_takes_llama_servers_fields(stage, route, fields, answer, content):
    assert choice_of(stage.ask(route, answer, messages=HELLO, **fields))["message"]["content"] == content


def test_chat_gives_probabilities_and_repeats_by_llama_servers_names(stage):
    entries = choice_of(stage.ask(CHAT, "Hi.", n_probs=3))["logprobs"]["content"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [("H", 3), ("i", 3), (".", 3)]
    entries = choice_of(stage.ask(CHAT, "Hi.", n_probs=3, post_sampling_probs=True))["logprobs"]["content"]
    assert [(entry["prob"], len(entry["top_probs"])) for entry in entries] == [(1, 1)] * 3
    stage.actor.answers = ["A.", "B."]
    choices = stage.http.post(CHAT, json={"messages": HELLO, "n_cmpl": 2}).json()["choices"]
    assert [choice["message"]["content"] for choice in choices] == ["A.", "B."]


@pytest.mark.parametrize(("echo", "content"), [(True, "Once upon"), (False, " upon")])
def test_echo_begins_the_answer_with_the_message_that_it_continues(echo, content):
    with stage_with("{% for m in messages %}{{ m.content }}{% endfor %}") as stage:
        messages = [*HELLO, {"role": "assistant", "content": "Once\x01"}]
        reply = stage.ask(CHAT, " upon", messages=messages, continue_final_message="content", echo=echo)
    assert choice_of(reply)["message"]["content"].replace("\x01", "") == content


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"lora": [{"id": 0, "scale": 0.5}]}, "an adapter that is not loaded"),
        (CHAT, {"documents": [{"text": "Code 4417."}]}, "no place for documents"),
        (CHAT, {"max_new_tokens": 5}, "Use max_tokens."),
        (CHAT, {"guided_json": {}}, "Use response_format."),
        (CHAT, {"think": False}, "Use enable_thinking."),
        (CHAT, {"reasoning": {"effort": "low"}}, "Use reasoning_effort."),
        (CHAT, {"temprature": 0}, "Use temperature."),
        (CHAT, {"temperature": -1}, "temperature"),
        (RESPONSES, {"max_tokens": 5}, "Use max_output_tokens."),
        (MESSAGES, {"stop": ["a"]}, "Use stop_sequences."),
        (COMPLETIONS, {"prompt": "a", "grammar_lazy": True}, "'grammar_lazy' other than false"),
    ],
)
def test_a_refusal_names_the_way_out(stage, route, fields, cause):
    reply = stage.ask(route, **fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_citations_are_refused_by_name(stage, in_result, enabled):
    source = {"type": "text", "media_type": "text/plain", "data": "Code 4417."}
    block = {"type": "document", "source": source, "citations": {"enabled": enabled}}
    if in_result:
        block = {"type": "tool_result", "tool_use_id": "c1", "content": [block]}
    reply = stage.ask(MESSAGES, messages=[{"role": "user", "content": [block]}])
    assert (reply.status_code, "citations.enabled" in reply.text) == (400 if enabled else 200, enabled)


def test_each_request_gets_the_adapter_scales_that_it_asks_for_even_beside_others(tmp_path):
    path = tiny_families.llama(tmp_path / "model.gguf")
    first, second = (write_adapter(tmp_path / f"{seed}.gguf", seed) for seed in range(2))
    body = {"prompt": [5, 6, 7, 8] * 20, "n_predict": 24, "n_probs": 2, "temperature": 0, "ignore_eos": True}

    def answers(scales, asked):
        adapters = list(zip((first, second), scales, strict=True))
        runtime = load_runtime(EngineConfig(model=path, lora=adapters, n_ctx=256, slots=3, general_corpus=False))
        with closing(runtime), serving_in_process(runtime) as url, ThreadPoolExecutor(3) as pool:

            def answer(lora):
                reply = httpx.post(f"{url}/completion", json=body | {"lora": lora}, trust_env=False, timeout=60)
                return reply.json()["completion_probabilities"]

            listed = httpx.get(f"{url}/lora-adapters", trust_env=False).json()
            assert [(each["path"], each["scale"]) for each in listed] == [("0.gguf", scales[0]), ("1.gguf", scales[1])]
            return list(pool.map(answer, asked))

    expected = [answers(scales, [[]])[0] for scales in ((1, 0), (0, 0.5), (0, 0))]
    assert expected[0] != expected[1] != expected[2] != expected[0]
    assert answers((1, 0), [[], [{"id": 1, "scale": 0.5}], [{"id": 0, "scale": 0}]] * 2) == expected * 2


def test_documents_reach_a_template_that_has_a_place_for_them():
    with stage_with(SHOWS_VARIABLES) as stage:
        assert stage.ask(CHAT, documents=[{"title": "Gate", "text": "Code 4417."}]).is_success
    assert "Code 4417." in stage.prompt


@pytest.mark.parametrize(
    ("settings", "route", "fields", "thinks"),
    [
        ({}, MESSAGES, {}, "False"),
        ({}, MESSAGES, {"output_config": {"effort": "high"}}, "False"),
        ({}, MESSAGES, {"thinking": {"type": "adaptive"}}, "True"),
        ({}, MESSAGES, {"chat_template_kwargs": {"enable_thinking": True}}, "True"),
        ({"reasoning": "on"}, MESSAGES, {}, "True"),
        ({"reasoning_budget": 99}, MESSAGES, {}, "True"),
        ({"reasoning": "on"}, MESSAGES, {"thinking": {"type": "disabled"}}, "False"),
        ({}, CHAT, {}, ""),
        ({"reasoning": "on"}, CHAT, {"enable_thinking": False}, "False"),
    ],
)
def test_whether_the_template_is_told_to_think(settings, route, fields, thinks):
    with stage_with(SHOWS_VARIABLES, **settings) as stage:
        assert stage.ask(route, **fields).is_success
    assert stage.prompt.endswith(f"thinks={thinks}\x01")


def test_a_thought_that_the_template_always_opens_is_closed_unless_it_is_asked_for():
    with stage_with("{{ messages | tojson }}\x01<think>") as stage:
        script = "<think>" + "a" * 30 + "</think>Yes."
        kinds = []
        for fields in ({}, {"thinking": {"type": "adaptive"}}):
            stage.actor.answer = [*script.encode(), END]
            kinds.append(whole(stage.ask(MESSAGES, **fields))["content"][0]["type"])
    assert kinds == ["text", "thinking"]


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_an_answers_reasoning_reaches_the_template_when_it_is_sent_back(stage, route):
    fields = {"thinking": {"type": "adaptive"}} if route == MESSAGES else {}
    reply = whole(stage.ask(route, thought_in("hermes", "Marzipan.") + "Yes.", **fields))
    if route == RESPONSES:
        turn = reply["output"]
    elif route == MESSAGES:
        turn = [{"role": "assistant", "content": reply["content"]}]
    else:
        turn = [reply["choices"][0]["message"]]
    name = "input" if route == RESPONSES else "messages"
    assert stage.ask(route, **{name: [*HELLO, *turn, *HELLO]}).is_success
    assert '"reasoning_content": "Marzipan."' in stage.prompt


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(("fields", "kept"), [({}, True), ({"store": False}, False), ({"cache_prompt": False}, False)])
def test_an_answer_that_is_not_to_be_stored_teaches_the_drafter_nothing(route, fields, kept):
    secret = "qzj7xkw9vqp3mzt8hxb5"
    with stage_with(SHOWS_VARIABLES) as stage:
        for _ in range(3):
            assert stage.ask(route, secret, **fields).is_success
        accepted = stage.ask(CHAT, secret).json()["timings"]["draft_n_accepted"]
    assert (accepted > len(secret) // 2) == kept
