"""Thinking, budgets, stop strings and tools on SmolLM3-3B and Granite 3.1, through both SDKs and a real server.

Decoding is greedy, but rounding differs by processor and templates show the date, so no test expects an exact text.
"""

import json
import re
from typing import NamedTuple

import anthropic
import jsonschema
import openai
import pytest
from helpers import serving
from published_models import gguf_of

LEAKED_MARKUP = re.compile(r"</?think>|<\|?/?tool_call|<\|im_|^\s*(user|assistant)\n")
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
DESCRIPTION = "Get the current temperature in a city."
TURN_OPENING = 8  # tokens; each prompt extends the last, but for those that open the model's turn


class Reply(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]  # the id and the arguments of each
    ending: str  # end, length or calls
    prompt_tokens: int
    cached_tokens: int


class OpenAIChat:
    """A conversation, which sends back each reply as the SDK gave it. `tools` is a tool choice, or None."""

    def __init__(self, url):
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self._messages = []

    def say(self, text):
        self._messages.append({"role": "user", "content": text})

    def give_results(self, calls, result):
        self._messages += [{"role": "tool", "tool_call_id": id, "content": result} for id, _ in calls]

    def reply(self, *, thinks=False, budget=-1, stop=(), tools=None, max_tokens=80, **extra):
        function = {"name": "get_weather", "description": DESCRIPTION, "parameters": WEATHER, "strict": True}
        response = self._client.chat.completions.create(
            model="any",
            messages=self._messages,
            max_tokens=max_tokens,
            stop=list(stop),
            tools=[{"type": "function", "function": function}] if tools else openai.omit,
            tool_choice=tools or openai.omit,
            reasoning_effort=openai.omit if thinks else "none",
            extra_body={"reasoning_budget_tokens": budget, **extra},
        )
        choice, usage = response.choices[0], response.usage
        self._messages.append(choice.message.model_dump(exclude_none=True))
        return Reply(
            getattr(choice.message, "reasoning_content", None) or "",
            choice.message.content or "",
            [(call.id, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()],
            {"stop": "end", "length": "length", "tool_calls": "calls"}[choice.finish_reason],
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )


class AnthropicChat:
    """The same, streamed."""

    def __init__(self, url):
        self._client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        self._messages = []

    def say(self, text):
        self._messages.append({"role": "user", "content": text})

    def give_results(self, calls, result):
        self.say([{"type": "tool_result", "tool_use_id": id, "content": result} for id, _ in calls])

    def reply(self, *, thinks=False, budget=-1, stop=(), tools=None, max_tokens=80, **extra):
        tool = {"name": "get_weather", "description": DESCRIPTION, "input_schema": WEATHER, "strict": True}
        thinking = {"type": "enabled", "budget_tokens": budget} if budget >= 0 else {"type": "adaptive"}
        with self._client.messages.stream(
            model="any",
            messages=self._messages,
            max_tokens=max_tokens,
            stop_sequences=list(stop),
            tools=[tool] if tools else anthropic.omit,
            tool_choice={"type": "any" if tools == "required" else tools} if tools else anthropic.omit,
            thinking=thinking if thinks else anthropic.omit,
            extra_body=extra,
        ) as stream:
            message = stream.get_final_message()
        self._messages.append({"role": "assistant", "content": message.content})
        usage, endings = message.usage, {"max_tokens": "length", "tool_use": "calls"}
        return Reply(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(block.id, block.input) for block in message.content if block.type == "tool_use"],
            endings.get(message.stop_reason, "end"),
            usage.input_tokens + usage.cache_read_input_tokens + (usage.cache_creation_input_tokens or 0),
            usage.cache_read_input_tokens,
        )


@pytest.fixture(scope="module")
def url(request):
    """Of a server for the model that the test names."""
    with serving("-m", gguf_of(request.param), "-c", 4096, "--temp", 0) as server:
        yield server.url


@pytest.fixture(params=[OpenAIChat, AnthropicChat])
def chat(request, url):
    return request.param(url)


on_both = pytest.mark.parametrize("url", ["SmolLM3-3B", "granite"], indirect=True)
on_smollm3 = pytest.mark.parametrize("url", ["SmolLM3-3B"], indirect=True)


def check_answer(reply, wanted):
    """These models often go on to explain, so an answer may reach its limit."""
    assert wanted in reply.text and not reply.calls, reply
    assert not LEAKED_MARKUP.search(reply.text), reply


@on_both
def test_an_answer_without_thinking(chat):
    chat.say("What is the capital of France? Answer in one word.")
    reply = chat.reply()
    check_answer(reply, "Paris")
    assert (reply.reasoning, reply.ending) == ("", "end")


@on_smollm3
def test_thinking_is_returned_apart_from_the_answer(chat):
    chat.say("What is the capital of France? Answer in one word.")
    reply = chat.reply(thinks=True, max_tokens=600)
    check_answer(reply, "Paris")
    assert "France" in reply.reasoning


@on_both
@pytest.mark.parametrize("budget", [0, 24])
def test_a_sound_answer_follows_a_spent_budget(chat, budget):
    """Granite does not think, so its answer must be left alone."""
    chat.say("What is the capital of Australia?")
    reply = chat.reply(thinks=True, budget=budget)
    check_answer(reply, "Canberra")
    assert len(reply.reasoning.split()) <= budget


@on_smollm3
def test_a_budgets_message_ends_the_thinking(chat):
    chat.say("What is the capital of Australia?")
    reply = chat.reply(thinks=True, budget=16, reasoning_budget_message="\nI must answer now.")
    check_answer(reply, "Canberra")
    assert reply.reasoning.endswith("\nI must answer now.")


@on_both
def test_a_stop_string_ends_the_answer(chat):
    chat.say("List the days of the week, and nothing else.")
    reply = chat.reply(stop=["Thursday"])
    check_answer(reply, "Wednesday")
    assert "Thursday" not in reply.text and reply.ending == "end"


@on_smollm3
def test_a_stop_string_does_not_end_the_thinking(chat):
    chat.say("List Monday, Thursday and all other days of the week in their order, and nothing else.")
    reply = chat.reply(thinks=True, budget=48, max_tokens=140, stop=["Thursday"])
    check_answer(reply, "Wednesday")
    assert "Thursday" in reply.reasoning and "Thursday" not in reply.text


@on_both
@pytest.mark.parametrize("thinks", [False, True])
def test_three_turns_of_strict_calls_and_their_results(chat, thinks):
    """Models this small may guess where they should call, so calls after the first are required.

    They may also call again, above all when the budget ends a thought before that has come to the result.
    """
    options = {"thinks": thinks, "budget": 64 if thinks else -1, "max_tokens": 120}
    earlier_prompt = 0
    for city, degrees in [("Paris", "17"), ("Tokyo", "23"), ("Lima", "29")]:
        chat.say(f"How warm is it in {city} now, in celsius? Use the get_weather tool.")
        reply = chat.reply(tools="required" if earlier_prompt else "auto", **options)
        assert reply.ending == "calls" and city in reply.calls[0][1]["city"], reply
        for _ in range(3):
            assert not LEAKED_MARKUP.search(reply.text), reply
            for _, arguments in reply.calls:
                jsonschema.validate(arguments, WEATHER)
            assert reply.cached_tokens >= earlier_prompt - TURN_OPENING
            earlier_prompt = reply.prompt_tokens
            chat.give_results(reply.calls, f"It is {degrees} degrees celsius in {city}.")
            reply = chat.reply(tools="auto", **options)
            if not reply.calls:
                break
        check_answer(reply, degrees)
        assert reply.cached_tokens >= earlier_prompt - TURN_OPENING
        earlier_prompt = reply.prompt_tokens


@pytest.mark.parametrize("url", ["granite"], indirect=True)
@pytest.mark.parametrize("client", [OpenAIChat, AnthropicChat])
def test_sampled_strict_calls_follow_their_schema_and_never_arrive_as_markup(url, client):
    """Granite often opens a call with <tool_call>, where its template has <|tool_call|>."""
    calls = []
    for seed in range(16):
        chat = client(url)
        chat.say("How warm is it in Oslo now, in kelvin? Use the get_weather tool.")
        reply = chat.reply(tools="auto", temperature=1, seed=seed)
        assert not LEAKED_MARKUP.search(reply.text), reply
        calls += reply.calls
    assert len(calls) >= 8
    for _, arguments in calls:
        jsonschema.validate(arguments, WEATHER)
