"""Mixed requests against our own server on loopback, with disconnects and malformed bodies among them."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from helpers import serving, wait_until

REQUESTS = 2000
CLIENTS = 6
MOST_GROWTH = 100e6  # bytes of resident memory, once the first fifth of the requests has filled the caches
WORDS = ["red", "boat", "seven", "quietly", "under", "market", "stone", "and", "the", "of"]
CANARY = {"prompt": "one two three one two three one", "max_tokens": 8, "temperature": 0.8, "seed": 1}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
ODD_VALUES = (None, -1, 1e30, 2**70, "", "x", [], [[]], [1, "a"], {}, {"type": 1}, True, "\ud800")
FIELDS = [
    "prompt",
    "max_tokens",
    "stop",
    "seed",
    "logit_bias",
    "logprobs",
    "response_format",
    "prediction",
    "stream",
    "top_p",
    "top_k",
    "other",
]


def send(client: httpx.Client, index: int) -> tuple[str, object]:
    choose = random.Random(index)
    text = " ".join(choose.choices(WORDS, k=choose.randint(1, 5)) * 2)
    body = {"prompt": text, "max_tokens": choose.randint(1, 6), "stream": choose.random() < 0.5}
    kind = choose.choice(["plain"] * 4 + ["turn", "chat", "schema", "canary", "disconnect", "odd value", "cut off"])
    if kind == "canary":
        return kind, client.post("/v1/completions", json=CANARY).raise_for_status().json()["choices"][0]["text"]
    if kind == "disconnect":
        with client.stream("POST", "/v1/completions", json=body | {"max_tokens": 200, "stream": True}) as response:
            time.sleep(choose.random() / 5)
            return kind, response.status_code
    route = "/v1/completions"
    if kind == "chat":
        route, body["messages"] = "/v1/chat/completions", [{"role": "system", "content": body.pop("prompt")}]
    elif kind == "turn":  # of one of many conversations, which keeps the prompt cache full
        body["prompt"] = " ".join(random.Random(choose.randrange(40)).choices(WORDS, k=choose.randint(40, 80))) + text
    elif kind == "schema":
        body["response_format"] = SCHEMA
    elif kind == "odd value":
        body[choose.choice(FIELDS)] = choose.choice(ODD_VALUES)
    data = json.dumps(body)
    response = client.post(route, content=data[: choose.randrange(len(data))] if kind == "cut off" else data)
    return kind, 500 if "server_error" in response.text else response.status_code


def is_idle(client: httpx.Client) -> bool:
    metrics = client.get("/metrics").text
    return "echodraft_running_requests 0.0" in metrics and "echodraft_queue_depth 0.0" in metrics


def test_mixed_requests_cause_no_error_and_leave_nothing_behind(model):
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        with (
            serving("-m", model, "-np", 4, "-c", 1024, "--cache-ram", 16, "-t", 2) as process,
            httpx.Client(base_url=process.url, timeout=600, trust_env=False) as client,
        ):
            log = pool.submit(process.stderr.read)  # a full pipe would block the server
            server = psutil.Process(process.pid)
            outcomes = Counter(pool.map(lambda index: send(client, index), range(REQUESTS // 5)))
            warm_bytes = server.memory_info().rss
            outcomes.update(pool.map(lambda index: send(client, index), range(REQUESTS // 5, REQUESTS)))
            wait_until(lambda: is_idle(client))
            growth = server.memory_info().rss - warm_bytes
        assert "Traceback" not in log.result()
    assert [(kind, status) for kind, status in outcomes if kind != "canary" and status >= 500] == []
    assert len([text for kind, text in outcomes if kind == "canary"]) == 1
    assert growth < MOST_GROWTH
