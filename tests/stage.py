"""A server on a scripted model, with the official clients and a plain one."""

import anthropic
import httpx
import openai
from families import SAVE, TOOL, Actor, acting, call_in, serving_in_process, thought_in
from sdk_types import CHAT, MESSAGES, RESPONSES

BODY = 'line "one"\nlíne two'
FLAT_TOOL = {"type": "function", **TOOL["function"]}
HELLO = [{"role": "user", "content": "Hello."}]
ASKING = {CHAT: {"messages": HELLO}, RESPONSES: {"input": HELLO}, MESSAGES: {"messages": HELLO, "max_tokens": 2000}}
TOOLS = {CHAT: [TOOL], RESPONSES: [FLAT_TOOL], MESSAGES: [{"name": "save", "input_schema": SAVE}]}
LIMIT = {CHAT: "max_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}


class Stage:
    def __init__(self, format, actor, url):
        self.format, self.actor, self.url = format, actor, url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)
        self.http = httpx.Client(base_url=url, headers={"x-api-key": "key"}, timeout=60, trust_env=False)

    def will_call(self, times=1):
        self.actor.answers = [thought_in(self.format, "Let me see.") + call_in(self.format, BODY)] * times

    def will_call_and_answer(self):
        self.will_call()
        self.actor.answers.append("<|channel|>final<|message|>" * (self.format == "gpt-oss") + "Saved.")

    def ask(self, route, answer="Hi.", headers=None, **body):
        """Send a greeting with these further fields, and have the model write `answer`."""
        self.actor.answers = [answer] * body.get("n", 1)
        return self.http.post(route, json=ASKING.get(route, {}) | body, headers=headers)

    @property
    def prompt(self):
        return self.actor.prompts[-1]


def staged(format, n_ctx=16384, **settings):
    runtime = acting(format, actor := Actor(), n_ctx)
    with serving_in_process(runtime, api_keys=["key"], **settings) as url:
        stage = Stage(format, actor, url)
        with stage.http:
            yield stage
