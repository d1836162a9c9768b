"""Huge, deep and odd requests to a real server, which runs under a cap on its memory."""

import json

import pytest
from fuzz_requests import fuzz, watched

HI = [{"role": "user", "content": "Hi"}]
HUGE = "word " * (3 << 20)


@pytest.fixture(scope="module")
def client():
    with watched("--allow-origin", "https://editor.example") as each:
        yield each


def chat(client, **body):
    return client.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 4, **body})


def calling(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "ok"}]


def chained(count, link):
    links = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(count)}
    return {"$defs": links | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def test_requests_drawn_from_each_schema_never_fail_the_server(client):
    statuses = fuzz(client, 0, lambda sent: sent < 600)
    assert statuses.keys() == {200, 400}
    assert min(statuses.values()) > 100


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda: {"prompt": [1] * 2_000_000 + [None]}, "values"),
        (lambda: {"prompt": [1] * 200_000 + [None]}, "prompt.200000: Input should be a valid integer"),
        (lambda: {"prompt": [1] * 200_000}, "maximum context length is"),
        (lambda: {"prompt": "a", "metadata": [[]] * 3_500_000}, "values"),
        (lambda: {"prompt": '\\",' * 1_000_000}, "maximum context length is"),
        (lambda: {"prompt": "a", "stop": list(map(str, range(65)))}, "stop: List should have at most 64 items"),
        (lambda: {"messages": [{"role": "user", "content": "a"}] * 20_000}, "maximum context length is"),
        (lambda: {"messages": [{**HI[0], "name": HUGE}]}, "maximum context length is"),
        (lambda: {"messages": calling(json.dumps({"a": HUGE}))}, "maximum context length is"),
        (lambda: {"messages": calling('{"a":' * 600 + "1" + "}" * 600)}, "nested too deeply"),
        (
            lambda: {"messages": HI, "tools": [{"type": "function", "function": {"name": "f", "description": HUGE}}]},
            "maximum context length is",
        ),
    ],
)
def test_size_is_checked_first(client, body, cause):
    body = body()
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    response = client.post(route, content=json.dumps(body, separators=(",", ":")))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("count", [1000, 4000, 20_000])
@pytest.mark.parametrize(
    "link",
    [
        lambda inner: {"type": "object", "properties": {"a": inner}, "required": ["a"]},
        lambda inner: {"type": "array", "items": inner},
        lambda inner: {"anyOf": [inner, {"type": "null"}]},
        lambda inner: {"allOf": [inner, inner]},
        lambda inner: inner,
    ],
)
def test_no_chain_of_references_crashes_the_server(client, count, link):
    wanted = {"type": "json_schema", "json_schema": {"schema": chained(count, link)}}
    response = chat(client, response_format=wanted)
    assert response.status_code == 200 or "error" in response.json()
    assert response.status_code in ((400,) if count == 20_000 else (200, 400))
    assert chat(client).status_code == 200


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "minItems": 10**9},
        {"type": "array", "maxItems": 10**9},
        {"type": "string", "minLength": 10**9},
        {"type": "string", "pattern": "((a{999}){999}){999}"},
        {"type": "integer", "multipleOf": 10**9 + 7, "minimum": -(10**300)},
        {"type": "number", "multipleOf": 2**31},
        {"allOf": [{"multipleOf": each} for each in (997, 991, 983)]},
        {"type": "string", "pattern": "^((a{999}){999}){999}$"},
        {"type": "string", "pattern": "^a+$", "minLength": 10**9},
        {"enum": list(range(100_000))},
        {"enum": ["x" * 200_000]},
        {"const": "ab" * 500_000},
        {"type": "string", "pattern": "a?" * 100_000},
        {"properties": {str(key): True for key in range(30_000)}},
        {"properties": {str(key): True for key in range(2000)}},
        {"required": list(map(str, range(30_000)))},
    ],
    ids=lambda schema: str(schema)[:40],
)
def test_no_bound_or_width_crashes_the_server(client, schema):
    assert chat(client, response_format={"type": "json_schema", "json_schema": {"schema": schema}}).status_code < 500
    assert chat(client).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Origin": "https://editor.example"}, 200),
        ({"Host": "other.example:8080"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Origin": "https://editor.example"}, 200),
        ({"Host": "editor.example"}, 200),
        ({"Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_without_a_key_only_allowed_pages_are_answered(client, headers, status):
    body = json.dumps({"prompt": "a", "max_tokens": 1})
    response = client.post("/v1/completions", content=body, headers={"Content-Type": "text/plain", **headers})
    assert response.status_code == status
    assert ("--allow-origin" in response.text) == (status == 403)
