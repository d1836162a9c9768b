"""The forms of requests and replies that clients written for llama-server rely on."""

import json
from datetime import date

import httpx
import pytest
from families import serving_in_process
from scripted import END, ScriptedBackend, runtime_on, says

from echodraft.chat.prompter import ChatSettings

PROMPT = "one, twö, three; one"
ANSWER = ", twö, three; one, twö"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def post():
    runtime = runtime_on(ScriptedBackend(says(PROMPT.encode(), [*ANSWER.encode(), END])))
    with serving_in_process(runtime) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield lambda path, **body: client.post(path, json={"temperature": 0} | body)


@pytest.mark.parametrize("prompt", [[PROMPT], [list(PROMPT.encode())], {"prompt_string": PROMPT}])
def test_one_prompt_may_be_wrapped(post, prompt):
    assert post("/completion", prompt=prompt, n_predict=40).json()["content"] == ANSWER


@pytest.mark.parametrize("prompt", [["a", "b"], {}, {"prompt_string": "a", "multimodal_data": ["AAAA"]}])
def test_no_part_of_a_prompt_is_dropped(post, prompt):
    assert post("/completion", prompt=prompt, n_predict=1).status_code == 400


@pytest.mark.parametrize(
    ("bias", "first"),
    [
        ([], ","),
        ([[65, 100]], "A"),
        ([[44, False], [66, 3]], "B"),
        ({"44": False, "66": 3}, "B"),
        ([["x,", False], ["B", 3]], "B"),
        ({"A": 100}, "A"),
    ],
)
def test_biases_may_be_pairs_and_bans(post, bias, first):
    assert post("/completion", prompt=PROMPT, n_predict=1, logit_bias=bias).json()["content"] == first


@pytest.mark.parametrize(
    "bias",
    [[[1]], [[1, 2, 3]], [["word", 101]], [["w" * 20_000, 1]], [[1, True]], [[1, "2"]], [[9999, 1]], {"1": True}],
)
def test_a_bias_that_cannot_be_applied_is_refused(post, bias):
    assert post("/completion", prompt=PROMPT, n_predict=1, logit_bias=bias).status_code == 400


def test_the_settings_show_stops_biases_and_bans(post):
    reply = post("/completion", prompt=PROMPT, n_predict=1, stop="x", ignore_eos=True, logit_bias=[[65, 1]])
    shown = reply.json()["generation_settings"]
    assert shown["logit_bias"] == [{"token": 65, "bias": 1}, {"token": END, "bias": None}]
    assert (shown["stop"], shown["ignore_eos"]) == (["x"], True)


def test_probabilities_stream_a_token_at_a_time_even_when_drafts_are_accepted(post):
    lines = post("/completion", prompt=PROMPT, n_predict=40, n_probs=2, stream=True).text.splitlines()
    *chunks, last = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert last["timings"]["draft_n_accepted"] > 0
    assert {len(chunk["completion_probabilities"]) for chunk in chunks} == {1}
    assert "".join(chunk["content"] for chunk in chunks) == ANSWER


def test_a_chat_takes_a_bare_schema_but_not_two(post):
    body = {"messages": HELLO, "max_tokens": 30, "json_schema": {"const": "yes"}}
    assert json.loads(post("/chat/completions", **body).json()["choices"][0]["message"]["content"]) == "yes"
    assert post("/chat/completions", **body, response_format={"type": "json_object"}).status_code == 400


def test_an_answer_is_either_continued_or_begun(post):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Well"}], "continue_final_message": True}
    assert post("/apply-template", **body).json()["prompt"].endswith("Well")
    assert post("/apply-template", **body, add_generation_prompt=True).status_code == 400


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_input_tokens_are_counted_as_they_would_be_read(post, prefix):
    read = post("/chat/completions", messages=HELLO, max_tokens=1).json()["usage"]["prompt_tokens"]
    wanted = {"object": "response.input_tokens", "input_tokens": read}
    assert post(f"{prefix}/chat/completions/input_tokens", messages=HELLO).json() == wanted
    assert post(f"{prefix}/responses/input_tokens", input="Hello").json() == wanted


def test_an_answer_that_must_end_cannot_ignore_its_end(post):
    reply = post("/completion", prompt=PROMPT, n_predict=30, ignore_eos=True, json_schema={"const": 1})
    assert reply.status_code == 400
    assert "ignore_eos" in reply.json()["error"]["message"]


def test_a_completion_names_the_build_that_made_it(post):
    assert post("/v1/completions", prompt=PROMPT).json()["system_fingerprint"].startswith("echodraft-")


def test_only_llama_servers_chat_route_continues_an_answer_unasked(post):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]

    def count(prefix, **options):
        return post(f"{prefix}/chat/completions/input_tokens", messages=begun, **options).json()["input_tokens"]

    assert count("") == count("/v1", continue_final_message=True) < count("/v1")
    assert count("", continue_final_message=False) == count("", add_generation_prompt=True) == count("/v1")
    assert post("/chat/completions", messages=[*begun, begun[-1]]).status_code == 400


@pytest.mark.parametrize(("prefix", "content"), [("", None), ("/v1", "")])
def test_a_stream_opens_as_each_routes_clients_expect(post, prefix, content):
    first = post(f"{prefix}/chat/completions", messages=HELLO, max_tokens=1, stream=True).text.splitlines()[0]
    assert json.loads(first.removeprefix("data: "))["choices"][0]["delta"]["content"] == content


def test_an_overflow_gives_both_lengths(post):
    error = post("/completion", prompt="a" * 5000).json()["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 5000, 4096)
    error = post("/chat/completions", messages=[{"role": "user", "content": "a" * 5000}]).json()["error"]
    assert (error["type"], error["code"]) == ("exceed_context_size_error", "context_length_exceeded")


def test_a_preflight_allows_nothing_unless_origins_are_named(post):
    asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    reply = httpx.options(post("/completion", prompt="a", n_predict=1).url, headers=asking, trust_env=False)
    assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (200, None)


@pytest.mark.parametrize(
    ("skips", "reasoning", "options", "thinks"),
    [
        ("not enable_thinking", "auto", {}, True),
        ("not enable_thinking", "off", {}, False),
        ("not enable_thinking", "off", {"reasoning_effort": "low"}, True),
        ("not enable_thinking | default(false)", "auto", {}, False),
        ("not enable_thinking | default(false)", "on", {}, True),
        ("not enable_thinking", "on", {"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_a_template_is_told_the_date_and_whether_to_think(skips, reasoning, options, thinks):
    template = f"{{{{ date_string }}}} {{{{ messages[0].content }}}}<think>{{% if {skips} %}}</think>{{% endif %}}"
    runtime = runtime_on(ScriptedBackend(says([], [])), chat=ChatSettings(template))
    with serving_in_process(runtime, reasoning=reasoning) as url:
        reply = httpx.post(f"{url}/apply-template", json={"messages": HELLO} | options, trust_env=False)
    assert reply.json()["prompt"] == f"{date.today():%d %b %Y} Hello<think>" + "</think>" * (not thinks)
