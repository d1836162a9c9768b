"""The forms of requests and replies that clients written for llama-server rely on."""

import json
from datetime import date
from itertools import accumulate

import httpx
import pytest
from families import serving_in_process
from scripted import END, ScriptedBackend, runtime_on, says

PROMPT = "one, twö, three; one"
ANSWER = ", twö, three; one, twö"
HELLO = [{"role": "user", "content": "Hello"}]


def chunks_of(reply):
    return [json.loads(line.removeprefix("data: ")) for line in reply.text.splitlines() if line.startswith("data: {")]


@pytest.fixture(scope="module")
def post():
    runtime = runtime_on(ScriptedBackend(says(PROMPT.encode(), [*ANSWER.encode(), END])))
    with serving_in_process(runtime) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield lambda path, **body: client.post(path, json={"temperature": 0} | body)


@pytest.mark.parametrize(
    "prompt", [[PROMPT], [list(PROMPT.encode())], {"prompt_string": PROMPT}, [ord("o"), PROMPT[1:-1], ord("e")]]
)
def test_one_prompt_may_be_wrapped(post, prompt):
    assert post("/completion", prompt=prompt, n_predict=40).json()["content"] == ANSWER


@pytest.mark.parametrize("prompt", [[], ["a", ""], [1, 2.5], {}, {"prompt_string": "a", "multimodal_data": ["AAAA"]}])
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
    *chunks, last = chunks_of(post("/completion", prompt=PROMPT, n_predict=40, n_probs=2, stream=True))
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


@pytest.mark.parametrize("constraint", [{"json_schema": {"const": 1}}, {"grammar": 'root ::= "a"'}])
def test_an_answer_that_must_end_cannot_ignore_its_end(post, constraint):
    reply = post("/completion", prompt=PROMPT, n_predict=30, ignore_eos=True, **constraint)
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
    runtime = runtime_on(ScriptedBackend(says([], [])), chat_template=template)
    with serving_in_process(runtime, reasoning=reasoning) as url:
        reply = httpx.post(f"{url}/apply-template", json={"messages": HELLO} | options, trust_env=False)
    assert reply.json()["prompt"] == f"{date.today():%d %b %Y} Hello<think>" + "</think>" * (not thinks)


def test_several_prompts_get_a_list_of_answers(post):
    first, second = post("/completion", prompt=[PROMPT + ", ", list(PROMPT.encode())], n_predict=40).json()
    assert [(each["index"], each["content"]) for each in (first, second)] == [(0, ANSWER[2:]), (1, ANSWER)]


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_progress_runs_from_what_was_cached_to_the_whole_prompt(path):
    def reports(text):
        given = {
            "/v1/chat/completions": {"messages": [{"role": "user", "content": text}]},
            "/v1/responses": {"input": text},
        }
        body = given.get(path, {"prompt": text}) | {"max_output_tokens" if "responses" in path else "max_tokens": 2}
        reply = httpx.post(url + path, json=body | {"stream": True, "return_progress": True}, trust_env=False)
        return [chunk["prompt_progress"] for chunk in chunks_of(reply) if "prompt_progress" in chunk]

    with serving_in_process(runtime_on(ScriptedBackend(says([], []), max_rows=64))) as url:
        cold, warm = reports("a" * 300), reports("a" * 300 + "b")
    for each in (cold, warm):
        read = [report["processed"] for report in each]
        assert read == sorted(set(read))
        assert (read[0], read[-1]) == (each[-1]["cache"], each[0]["total"])
    assert len(cold) > 5 > len(warm)
    assert warm[0]["cache"] >= 300 > cold[0]["cache"]


def test_each_chunk_has_timings_on_request(post):
    *chunks, _ = chunks_of(post("/completion", prompt=PROMPT, n_predict=40, stream=True, timings_per_token=True))
    counts = [chunk["timings"]["predicted_n"] for chunk in chunks if "timings" in chunk]
    assert len(counts) > 1
    assert counts == list(accumulate(len(chunk["tokens"]) for chunk in chunks))[: len(counts)]


def test_a_paced_stream_tells_neither_progress_nor_timings():
    body = {"prompt": "a", "n_predict": 3, "stream": True, "return_progress": True, "timings_per_token": True}
    with serving_in_process(runtime_on(ScriptedBackend(says(b"a", b"bcd"))), pace=True) as url:
        chunks = chunks_of(httpx.post(f"{url}/completion", json=body, trust_env=False))
    assert chunks[-1]["stop"]
    assert not any("timings" in chunk or "prompt_progress" in chunk for chunk in chunks)


@pytest.mark.parametrize(
    ("options", "kept"), [({"temperature": 0}, 1), ({"temperature": 50, "top_k": 3, "top_p": 1, "min_p": 0}, 3)]
)
def test_probabilities_after_sampling_are_those_of_the_tokens_that_were_kept(post, options, kept):
    bias = [[65, 1], [66, 2]]
    reply = post(
        "/completion", prompt=PROMPT, n_predict=1, n_probs=9, post_sampling_probs=True, logit_bias=bias, **options
    )
    (entry,) = reply.json()["completion_probabilities"]
    chances = {top["id"]: top["prob"] for top in entry["top_probs"]}
    assert (len(chances), sum(chances.values())) == (kept, pytest.approx(1))
    assert chances[entry["id"]] == entry["prob"]
