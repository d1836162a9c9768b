"""Mixed requests against our own server on loopback, with disconnects and malformed bodies among them."""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from benchmarks.harness.processes import ECHODRAFT
from benchmarks.harness.servers import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    dice = random.Random(index)
    text = " ".join(dice.choices(WORDS, k=dice.randint(1, 5)) * 2)
    body = {"prompt": text, "max_tokens": dice.randint(1, 6), "stream": dice.random() < 0.5}
    kind = dice.choice(["plain"] * 4 + ["turn", "chat", "schema", "canary", "disconnect", "odd value", "cut off"])
    if kind == "canary":
        return kind, client.post("/v1/completions", json=CANARY).raise_for_status().json()["choices"][0]["text"]
    if kind == "disconnect":
        with client.stream("POST", "/v1/completions", json=body | {"max_tokens": 200, "stream": True}) as response:
            time.sleep(dice.random() / 5)
            return kind, response.status_code
    route = "/v1/completions"
    if kind == "chat":
        route, body["messages"] = "/v1/chat/completions", [{"role": "system", "content": body.pop("prompt")}]
    elif kind == "turn":  # of one of many conversations, which keeps the prompt cache full
        body["prompt"] = " ".join(random.Random(dice.randrange(40)).choices(WORDS, k=dice.randint(40, 80))) + text
    elif kind == "schema":
        body["response_format"] = SCHEMA
    elif kind == "odd value":
        body[dice.choice(FIELDS)] = dice.choice(ODD_VALUES)
    data = json.dumps(body)
    response = client.post(route, content=data[: dice.randrange(len(data))] if kind == "cut off" else data)
    return kind, 500 if "server_error" in response.text else response.status_code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--cache-ram", type=int, default=16, help="MiB")
    parser.add_argument("-m", "--model", default=MODEL)
    args = parser.parse_args()
    outcomes, memory = Counter(), []
    options = ["-m", args.model, "-np", 4, "-c", 1024, "--cache-ram", args.cache_ram, "-t", args.threads]
    with serving([*ECHODRAFT, "serve", *options]) as client:
        memory.append(psutil.Process(client.pid).memory_info().rss // 10**6)
        with ThreadPoolExecutor(6) as pool:
            for done, outcome in enumerate(pool.map(lambda index: send(client, index), range(args.requests)), 1):
                outcomes[outcome] += 1
                if done % (args.requests // 5) == 0:
                    memory.append(psutil.Process(client.pid).memory_info().rss // 10**6)
        time.sleep(2)
        idle = all(
            f"echodraft_{name} 0.0" in client.get("/metrics").text for name in ("running_requests", "queue_depth")
        )
    failures = sum(count for (kind, result), count in outcomes.items() if kind != "canary" and result >= 500)
    answers = sum(kind == "canary" for kind, _ in outcomes)
    print(*sorted(outcomes.items(), key=str), sep="\n")
    print(f"5xx: {failures}. Slots all free: {idle}. Different answers to one seeded request: {answers}. MB: {memory}")
    sys.exit(bool(failures or not idle or answers != 1))


if __name__ == "__main__":
    main()
