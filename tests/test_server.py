"""The server, over real HTTP on loopback."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import jsonschema
import openai
import pytest
from helpers import CODE, COPY_PROMPT, EDIT_CHAT, refusal, serving, wait_until
from prometheus_client.parser import text_string_to_metric_families

from echodraft.drafting.ngram_files.storage import open_cache

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Say hello."}]
ENDLESS = {"prompt": "1, 2, 3,", "max_tokens": 900, "logit_bias": dict.fromkeys("024", -100), "draft": False}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "rainy": {"type": "boolean"}},
    "required": ["city", "rainy"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Look it up", "parameters": CITY}}


@pytest.fixture(scope="module")
def server(model):
    with serving("-m", model, "-c", 1024, "-np", 2, "--queue", 1, "--exact", "--api-key", "alice,bob") as process:
        yield process


def client_for(server, key="alice"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(server):
    return client_for(server)


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": "Bearer alice"}, timeout=120) as opened:
        yield opened


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def wait_for(http, name, value):
    wait_until(lambda: metrics(http)[f"echodraft_{name}"] == value)


def test_chat_is_the_same_whole_streamed_and_undrafted(client):
    request = {"model": "any", "messages": EDIT_CHAT, "max_tokens": 40, "temperature": 0, "user": "harmless"}
    whole = client.chat.completions.create(**request)
    plain = client.chat.completions.create(**request, extra_body={"draft": False})
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    text = whole.choices[0].message.content
    assert text == plain.choices[0].message.content == "".join(c.choices[0].delta.content or "" for c in chunks)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 40
    assert whole.timings["draft_n_accepted"] > plain.timings["draft_n"] == 0
    assert last.timings["cache_n"] == last.usage.prompt_tokens_details.cached_tokens


def test_completion_options(client, tokenizer):
    complete = lambda **more: client.completions.create(model="m", prompt=COPY_PROMPT, **more).choices[0]  # noqa: E731
    stopped = complete(temperature=0, max_tokens=40, stop="for ", logprobs=2)
    assert (stopped.text, stopped.finish_reason) == (CODE[22 : CODE.index("for ")], "stop")
    assert len(stopped.logprobs.tokens) == len(stopped.logprobs.top_logprobs) > 5
    assert (
        complete(seed=1, temperature=2).text
        == complete(seed=1, temperature=2).text
        != complete(seed=2, temperature=2).text
    )
    assert complete(max_tokens=2, logit_bias={str(tokenizer.encode(" cat")[0]): 100}).text == " cat cat"


def test_parts_and_logprobs(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Say"}, {"type": "text", "text": "hello."}]}]
    ask = lambda messages: client.chat.completions.create(  # noqa: E731
        model="m", messages=messages, max_completion_tokens=5, temperature=0, logprobs=True, top_logprobs=3
    ).choices[0]
    choice = ask(parts)
    assert choice == ask([{"role": "user", "content": "Say\nhello."}])
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert all(entry.top_logprobs[0].logprob == entry.logprob < 0 for entry in choice.logprobs.content)


def test_a_prediction_is_counted(client):
    request = {
        "model": "m",
        "messages": [{"role": "user", "content": "Why is ice slippery?"}],
        "max_tokens": 40,
        "temperature": 0,
    }
    answer = client.chat.completions.create(**request, extra_body={"draft": False}).choices[0].message.content
    guess = {"type": "content", "content": answer[: len(answer) // 2] + " purple monkey dishwasher" * 3}
    predicted = client.chat.completions.create(**request, prediction=guess)
    assert predicted.choices[0].message.content == answer
    assert predicted.usage.completion_tokens_details.accepted_prediction_tokens > 5
    assert predicted.usage.completion_tokens_details.rejected_prediction_tokens > 0


def test_response_formats(client):
    ask = lambda form, **more: client.chat.completions.create(model="m", response_format=form, temperature=0, **more)  # noqa: E731
    shaped = ask({"type": "json_schema", "json_schema": {"name": "c", "schema": CITY, "strict": True}}, messages=HELLO)
    jsonschema.validate(json.loads(shaped.choices[0].message.content), CITY)
    assert shaped.timings["draft_n_accepted"] > 0
    loose = ask({"type": "json_object"}, messages=[{"role": "user", "content": 'Reply with {"a": 1}'}], max_tokens=200)
    assert isinstance(json.loads(loose.choices[0].message.content), dict)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_tool_calls(client, choice):
    request = {"model": "m", "messages": HELLO, "tools": [WEATHER], "tool_choice": choice, "temperature": 0}
    whole = client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    (call,) = whole.message.tool_calls
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert call.function.arguments == streamed.message.tool_calls[0].function.arguments
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    turn = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert (
        client.chat.completions.create(model="m", messages=turn, tools=[WEATHER], max_tokens=3).usage.prompt_tokens > 99
    )


def test_every_protocol_gives_the_same_answer_and_can_continue_one(server, client, http):
    greedy, theirs = {"model": "m", "temperature": 0}, anthropic.Anthropic(base_url=server.url, api_key="alice")
    text = client.chat.completions.create(**greedy, messages=HELLO, max_tokens=8).choices[0].message.content
    assert client.responses.create(**greedy, input=HELLO, max_output_tokens=8).output_text == text
    assert theirs.messages.create(model="m", messages=HELLO, max_tokens=8, extra_body=greedy).content[0].text == text
    prompt = http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
    tokens = http.post("/tokenize", json={"content": prompt}).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": tokens}).json()["content"] == prompt
    native = http.post("/completion", json={"prompt": tokens, "n_predict": 8, "temperature": 0}).json()
    assert (native["content"], native["stop_type"], native["tokens_evaluated"]) == (text, "limit", len(tokens))
    begun = [*HELLO, {"role": "assistant", "content": "One, two, three,"}]
    continued = client.chat.completions.create(
        **greedy, messages=begun, max_tokens=1, extra_body={"continue_final_message": True}
    )
    assert continued.choices[0].message.content == " four"
    assert (
        http.get("/props").json()["default_generation_settings"]["n_ctx"]
        == client.models.list().data[0].context_length
        == 1024
    )


def test_sampling_defaults_a_template_file_and_the_log(model, tmp_path):
    (tmp_path / "t.jinja").write_bytes("{{ opening }}\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    with serving("-m", model, "-c", 256, "--temp", 0, "--chat-template-file", tmp_path / "t.jinja") as process:
        request = {
            "messages": [{"role": "user", "content": "4, 5, 6,"}],
            "chat_template_kwargs": {"opening": "marzipan"},
        }
        assert httpx.post(f"{process.url}/apply-template", json=request).json()["prompt"] == "marzipan\n4, 5, 6,"
        answers = [
            httpx.post(f"{process.url}/chat/completions", json=request | {"max_tokens": 12}, timeout=60).json()
            for _ in range(2)
        ]
        assert answers[0]["choices"] == answers[1]["choices"]
        line = process.stderr.readline()
        assert "12 output tokens" in line and "tokens/s" in line and "marzipan" not in line


def test_an_agent_library_needs_only_the_base_url(server):
    import smolagents

    model = smolagents.OpenAIServerModel(
        "any", api_base=f"{server.url}/v1", api_key="alice", temperature=0, max_tokens=60
    )
    templates = smolagents.EMPTY_PROMPT_TEMPLATES | {"system_prompt": "Answer in one word."}
    agent = smolagents.ToolCallingAgent([], model, prompt_templates=templates, max_steps=1, verbosity_level=0)
    agent.run("What is the capital of France?")
    assert agent.memory.steps[1].tool_calls[0].name == "final_answer"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe\x00", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"temperature": NaN}', 400, "NaN"),
        (b'{"metadata":' + b"[" * 200 + b"]" * 200 + b"}", 400, "nested"),
        (b"[" * 100_000, 400, "nested"),
        (b" " * (17 << 20), 413, "16 MiB"),
        ({"messages": []}, 400, "messages"),
        ({"n": 33}, 400, "32 answers"),
        ({"best_of": 2}, 400, "'best_of'"),
        ({"audio": {}}, 400, "'audio'"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"logit_bias": {"99999999": 1}}, 400, "logit_bias"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nope"}}}}, 400, "schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "UTF-8"),
        ({"messages": [{"role": "assistant", "content": "a", "tool_calls": 5}]}, 400, "tool_calls"),
        ({"messages": [{"role": "user", "content": "word " * 2000}]}, 400, "context_length_exceeded"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_requests_get_openais_error_shape(http, body, status, cause):
    response = http.post(CHAT, content=body if isinstance(body, bytes) else json.dumps({"messages": HELLO} | body))
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.text


def test_keys_guard_everything_but_health(server, http, model):
    assert [card.id for card in client_for(server, "bob").models.list()] == [model.name]
    with pytest.raises(openai.AuthenticationError):
        client_for(server, "alic").models.list()
    statuses = [httpx.get(server.url + path).status_code for path in ("/health", "/metrics", "/v1/models", "/nothing")]
    assert statuses == [200, 401, 401, 404]


def test_one_key_never_speeds_up_another(server):
    def timings(key):
        request = {
            "model": "m",
            "prompt": "My grandmother's secret recipe begins with",
            "max_tokens": 30,
            "temperature": 0,
        }
        return client_for(server, key).completions.create(**request).timings

    first, again, other = timings("alice"), timings("alice"), timings("bob")
    assert again["draft_n_accepted"] > first["draft_n_accepted"] + 8
    assert other["draft_n_accepted"] <= first["draft_n_accepted"] + 2
    assert other["cache_n"] == 0


def test_sharing_a_batch_changes_no_output(client):
    def ask(prompt):
        return (
            client.completions.create(model="m", prompt=prompt, max_tokens=30, temperature=0.8, seed=1).choices[0].text
        )

    prompts = [COPY_PROMPT, "Once upon a time", CODE[:40]]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, prompts)) == list(map(ask, prompts))


def test_a_full_queue_answers_429_and_disconnects_free_it(http):
    before = metrics(http)["echodraft_output_tokens_total"]
    request = http.build_request("POST", "/v1/completions", json=ENDLESS | {"stream": True})
    streams = [http.send(request, stream=True) for _ in range(3)]
    wait_for(http, "queue_depth", 1)
    refused = http.post(CHAT, json={"messages": HELLO})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    for stream in streams:
        stream.close()
    wait_for(http, "queue_depth", 0)
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/completions", json=ENDLESS, timeout=0.3)
    wait_for(http, "running_requests", 0)
    after = metrics(http)
    assert after["echodraft_output_tokens_total"] - before < ENDLESS["max_tokens"]
    assert after["echodraft_busy_seconds_total"] > 0
    assert after["echodraft_first_token_seconds_count"] > 0


def test_a_port_in_use_is_named(server, model):
    assert "Cannot listen" in refusal("serve", "-m", model, "--port", server.url.rpartition(":")[2])


def test_sigterm_finishes_requests_and_saves_each_keys_cache(model, tmp_path):
    with serving(
        "-m", model, "-c", 256, "-lcd", tmp_path / "d.edc", "--api-key", "alice", "--api-key", "bob"
    ) as process:
        client_for(process, "bob").completions.create(model="m", prompt="marzipan", max_tokens=3, temperature=0)
        request = {"model": "m", "prompt": "1, 2, 3,", "max_tokens": 40, "temperature": 0, "stream": True}
        stream = client_for(process, "bob").completions.create(**request)
        next(stream), next(stream)
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].timings["predicted_n"] == 40
        assert process.wait(60) == 0
        assert "marzipan" not in process.stderr.read()
    (saved,) = tmp_path.glob("d.*.edc")
    assert len(open_cache(saved).texts) == 2


def test_a_paced_stream_has_equal_events_and_no_counts(model):
    with serving("-m", model, "-c", 512, "--pace-rate", 20) as process:
        request = {"model": "m", "messages": EDIT_CHAT, "max_tokens": 30, "temperature": 0}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        raw = httpx.post(process.url + CHAT, json=request | streaming, timeout=60).content
        events = raw.split(b"\n\n")[:-1]
        assert len(set(map(len, events))) == 1
        assert len(events) % 10 == 3
        assert len(events) >= 33
        assert b"timings" not in raw
        assert b"accepted" not in raw + httpx.get(f"{process.url}/metrics").content
        calling = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
        with client_for(process).chat.completions.stream(**request | calling) as stream:
            jsonschema.validate(
                json.loads(stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments), CITY
            )
        chunks = client_for(process).chat.completions.create(**request, stream=True)
        assert "total_price" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
