"""Send a real server requests drawn from each route's schema: python fuzz_requests.py SECONDS SEED

The server runs on loopback under a cap on its memory. No answer may be a 5xx, and /health must answer within a second.
"""

import json
import random
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
from helpers import serving
from tiny_models import write_gguf

from echodraft.protocols.anthropic import MessagesBody
from echodraft.protocols.llama_server import DetokenizeBody, TokenizeBody
from echodraft.protocols.openai_chat import ChatBody
from echodraft.protocols.responder import GENERATING

MEMORY = 2 << 30
BODIES = GENERATING | {
    "/v1/messages/count_tokens": MessagesBody,
    "/apply-template": ChatBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
SCHEMAS = {path: body.model_json_schema() for path, body in BODIES.items()}
TEXTS = (
    "",
    "a",
    "Hi there",
    "</s>",
    "\0",
    "\ud800",
    "é😀",
    "{{ 1 }}",
    "<tool_call>",
    '{"a": 1}',
    "[" * 700,
    "x" * 9000,
)
NUMBERS = (0, 1, 2, 5, -1, 20, 258, 259, 2**31, 2**70, 0.5, 1e308, -1e-9)
TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
KEYWORDS = {
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "minimum", "maximum", "multipleOf"), NUMBERS),
    "pattern": ("^a+$", "(", "^(a{999}){999}$", "(" * 400 + ")" * 400, r"\1", ".*a.{40}$"),
    "format": ("date", "uri", "other"),
    "$ref": ("#", "#/$defs/a", "#/$defs/b", "#/none", "other"),
    "enum": ([], [1, "a", None], [{}], "a"),
    "required": (["a"], ["z"], [1], "a"),
    "type": (*TYPES, list(TYPES), "other"),
}
GBNF = ('"a"', '""', "[a-z]", "[^a]*", ".?", "root", "root?", "|", '("é" root)+', '"b"{999999}', "(", "other")
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


class Drawing(random.Random):
    def anything(self, depth=0):
        if depth > 2 or self.random() < 0.6:
            return self.choice((*TEXTS, *NUMBERS, None, True))
        items = [self.anything(depth + 1) for _ in range(self.randrange(3))]
        return self.choice([items, {self.choice(("type", "text", "name", "id", "1")): item for item in items}])

    def json_schema(self, depth=0):
        shape = {key: self.choice(KEYWORDS[key]) for key in self.sample(list(KEYWORDS), self.randrange(3))}
        for key in self.sample(("properties", "$defs", "items", "anyOf", "oneOf", "allOf"), 2 if depth < 2 else 0):
            a, b = self.json_schema(depth + 1), self.json_schema(depth + 1)
            shape[key] = a if key == "items" else [a, b] if key.endswith("Of") else {"a": a, "b": b}
        return shape

    def message(self):
        """The chat routes leave a message's fields to the chat layer, so their schema does not have them."""
        call = {"id": "a", "function": {"name": self.choice(TEXTS), "arguments": self.choice(TEXTS)}}
        message = {"role": self.choice(("user", "assistant", "system", "tool")), "content": self.choice(TEXTS[:-1])}
        key = self.choice(("content", "name", "tool_calls", "tool_call_id", "reasoning_content"))
        return message | self.choice([{}, {}, {"tool_calls": [call]}, {key: self.anything()}])

    def value(self, shape, root, name="", depth=0):
        if self.random() < 0.02 or depth > 12:
            return self.anything()
        if "$ref" in shape:
            return self.value(root["$defs"][shape["$ref"].rpartition("/")[2]], root, name, depth + 1)
        if "anyOf" in shape:
            return self.value(self.choice(shape["anyOf"]), root, name, depth + 1)
        if "const" in shape or "enum" in shape:
            return self.choice(shape.get("enum") or [shape["const"]])
        kind = shape.get("type")
        if kind == "array":
            return [self.value(shape["items"], root, name, depth + 1) for _ in range(self.choice((0, 1, 1, 2, 3)))]
        if "properties" in shape:
            chance = 0.5 if depth else 0.12
            wanted = [key for key in shape["properties"] if key in shape.get("required", ()) or self.random() < chance]
            return {key: self.value(shape["properties"][key], root, key, depth + 1) for key in wanted}
        if kind == "object" and name == "messages":
            return self.message()
        if kind == "object" and ("schema" in name or name == "parameters"):
            return self.json_schema()
        if name == "grammar":
            return "root ::= " + " ".join(self.choices(GBNF, k=self.randrange(1, 8)))
        usual = {"string": TEXTS, "integer": NUMBERS[:-3], "number": NUMBERS, "boolean": (True, False), "null": [None]}
        return self.choice(usual[kind][: self.choice((4, None))]) if kind in usual else self.anything()


@contextmanager
def watched(*options):
    """Yield a client of a server on a tiny model. On leaving, it has the longest wait for /health too."""

    def fill_in_the_middle(writer):
        for token, role in enumerate(("pre", "suf", "mid"), 259):
            writer.add_uint32(f"tokenizer.ggml.fim_{role}_token_id", token)

    def watch():
        waits = []
        while not done.wait(0.05):
            started = time.perf_counter()
            client.get("/health").raise_for_status()
            waits.append(time.perf_counter() - started)
        return max(waits, default=0)

    done = threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        model = write_gguf(Path(folder, "tiny.gguf"), "attention", fill_in_the_middle, ["<PRE>", "<SUF>", "<MID>"])
        with (
            serving("-m", model, "-t", 1, "-np", 2, "--no-general-corpus", *options) as server,
            httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
            ThreadPoolExecutor(2) as pool,
        ):
            resource.prlimit(server.pid, resource.RLIMIT_DATA, (MEMORY, MEMORY))
            log, slowest = pool.submit(server.stderr.read), pool.submit(watch)
            try:
                yield client
            finally:
                done.set()
                client.slowest_health_s = slowest.result()
                server.terminate()
        print(f"The slowest /health took {client.slowest_health_s:.2f} s.")
        assert "Traceback" not in log.result(), log.result()[-3000:]


def fuzz(client, seed, more):
    drawing, statuses = Drawing(seed), Counter()
    while more(statuses.total()):
        path = drawing.choice(list(SCHEMAS))
        body = drawing.value(SCHEMAS[path], SCHEMAS[path])
        if isinstance(body, dict) and drawing.random() < 0.95:  # or most of the time would go on generating
            body |= {name: 6 for name in LIMITS if name in SCHEMAS[path]["properties"]}
        response = client.post(path, content=json.dumps(body))
        failed = response.status_code >= 500 or "The server failed" in response.text
        assert not failed, f"{path} {json.dumps(body)}"
        statuses[response.status_code] += 1
    return statuses


if __name__ == "__main__":
    end, first = time.monotonic() + float(sys.argv[1]), int(sys.argv[2])
    with watched() as shared, ThreadPoolExecutor(3) as clients:
        counts = clients.map(lambda seed: fuzz(shared, seed, lambda _: time.monotonic() < end), range(first, first + 3))
        print(dict(sum(counts, Counter())))
    sys.exit(shared.slowest_health_s > 1)
