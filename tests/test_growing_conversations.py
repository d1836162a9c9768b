"""On every real template, each turn's prompt extends the last one, so that the prompt cache serves all of it."""

import json
import re
from itertools import count
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from llama_sources import llama_sources
from scripted import ByteTokenizer
from test_templates import NOT_FOR_CHAT, PATH

from echodraft import EchodraftError
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest, Tools
from echodraft.chat.templates.template_files import read_template

ON_THE_HUB = {
    "SmolLM3": ("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"),
    "Granite-3.1": ("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json"),
}
# The property has no description and the schema has other keys, as in the tools that agents send.
TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Reads", "parameters": {"title": "R"} | PATH}}
]
TEXT = re.compile(r"TEXT\d+x")
THOUGHT = re.compile(r"THOUGHT\d+x")

# A step is what a client adds before it asks again.
IN_A_LOOP = ("call", "remark call", "call call", "remark call call", "call system")
WITH_A_USER = ("answer user", "answer user system", "answer system user", "call user")

# The templates that rewrite an earlier part of the prompt by design, with the steps at which they do.
EXCEPTIONS = {
    # The tools stand before the user's last message, which is where these models learned to find them.
    "Mistral-Small-3.2-24B-Instruct-2506": WITH_A_USER,
    "mistralai-Mistral-Nemo-Instruct-2407": WITH_A_USER,
    # Answers since the user's last message have a thought even if it is empty, and lose it with the next one.
    "Qwen3.5-4B": WITH_A_USER,
    "StepFun3.5-Flash": WITH_A_USER,
}


@pytest.fixture(scope="module")
def prompters():
    files = llama_sources(r"models/templates/.*\.jinja")
    sources = {Path(path).stem: text.decode() for path, text in files.items() if not NOT_FOR_CHAT.search(path)}
    sources |= {name: read_template(hf_hub_download(*place)) for name, place in ON_THE_HUB.items()}
    return {name: Prompter(ByteTokenizer(), 1 << 20, source) for name, source in sources.items()}


def turns(steps, *, system=True, thinks=False):
    """Yield a conversation at its start and after each step."""
    numbers = count()

    def said(role):
        return {"role": role, "content": f"TEXT{next(numbers)}x"}

    messages = [said("system"), said("user")] if system else [said("user")]
    yield messages
    for step in steps:
        words = step.split()
        answer = said("assistant") if words[0] != "call" else {"role": "assistant", "content": None}
        if thinks:
            answer["reasoning_content"] = f"THOUGHT{next(numbers)}x"
        results = []
        for _ in range(words.count("call")):
            path = f"TEXT{next(numbers)}x"
            function = {"name": "read", "arguments": json.dumps({"path": path})}
            answer.setdefault("tool_calls", []).append({"id": path.lower(), "type": "function", "function": function})
            results.append(said("tool") | {"tool_call_id": path.lower()})
        messages = [*messages, answer, *results, *(said(word) for word in words if word in ("user", "system"))]
        yield messages


def rendered(prompter, messages, tools=TOOLS, **variables):
    return prompter.encode(ChatRequest(messages, tools=Tools(tools), variables=variables)).rendered


def settled(prompt):
    """The opening of an answer need not be spelled as history is, so only what comes before it must last."""
    return prompt[: max(found.end() for found in TEXT.finditer(prompt))]


def rewriting_steps(prompter, steps, tools=TOOLS, **options):
    """Return the steps after which the prompt did not extend the last, though no thought was dropped from it."""
    rewriting, previous = set(), ""
    for step, messages in zip((None, *steps), turns(steps, **options), strict=True):
        prompt = rendered(prompter, messages, tools).text
        assert set(TEXT.findall(prompt)) == set(TEXT.findall(json.dumps(messages))), (step, prompt)
        thoughts_kept = set(THOUGHT.findall(previous)) <= set(THOUGHT.findall(prompt))
        if previous and thoughts_kept and not prompt.startswith(settled(previous)):
            rewriting.add(step)
        previous = prompt
    return rewriting


@pytest.mark.parametrize(
    ("tools", "system", "thinks"), [(TOOLS, True, False), (TOOLS, False, True), ([], True, True), ([], False, False)]
)
def test_each_turn_shows_every_text_and_extends_the_last(prompters, tools, system, thinks):
    assert len(prompters) > 70
    steps = (*IN_A_LOOP, *WITH_A_USER, "remark call") if system else (*WITH_A_USER, *IN_A_LOOP, "answer user")
    rewriting = {
        name: rewriting_steps(each, steps, tools, system=system, thinks=thinks) for name, each in prompters.items()
    }
    assert not {name: found for name, found in rewriting.items() if not found <= set(EXCEPTIONS.get(name, ()))}
    if tools and not thinks:
        assert {name for name, found in rewriting.items() if found} == set(EXCEPTIONS)


def test_no_repair_costs_a_loop_of_calls_its_reasoning(prompters):
    *_, plain = turns(["call", "call"], thinks=True)
    *_, repaired = turns(["remark call", "call system"], thinks=True)
    for name, prompter in prompters.items():
        thoughts = [len(set(THOUGHT.findall(rendered(prompter, each).text))) for each in (plain, repaired)]
        assert thoughts[0] == thoughts[1], name


def test_smollm3_shows_its_own_tools_and_only_the_call_and_its_result_are_spelled_for_it(prompters):
    first, second = (rendered(prompters["SmolLM3"], each, enable_thinking=False) for each in turns(["call"]))
    assert "### Tools" in first.text
    assert not second.tools_as_text
    assert second.text.removeprefix(first.text) == (
        '<tool_call>\n{"name": "read", "arguments": {"path": "TEXT2x"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nTEXT3x\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n"
    )


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "deepseek-ai-DeepSeek-V4", "SmolLM3"])
def test_a_late_system_message_with_no_place_of_its_own_is_the_users(prompters, name):
    *_, messages = turns(["answer user system"])
    as_user = [*messages[:-1], messages[-1] | {"role": "user"}]
    assert rendered(prompters[name], messages) == rendered(prompters[name], as_user)


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Granite-3.1"])
def test_a_late_system_message_keeps_its_role_where_it_can(prompters, name):
    *_, messages = turns(["answer user system"])
    assert re.search(r"system(\n|<\|end_of_role\|>)TEXT4x", rendered(prompters[name], messages).text)


def test_gemma_4_goes_on_with_its_turn_after_a_call_with_text_beside_it(prompters):
    *_, messages = turns(["remark call"])
    assert rendered(prompters["google-gemma-4-31B-it"], messages).text.endswith("<tool_response|>")


def test_results_stay_with_their_calls_where_a_turn_holds_one_call(prompters):
    *_, messages = turns(["call call"])
    swapped = [*messages[:-2], messages[-1], messages[-2]]
    prompt = rendered(prompters["meta-llama-Llama-3.3-70B-Instruct"], swapped).text
    assert TEXT.findall(prompt) == [f"TEXT{number}x" for number in range(6)]


def test_a_parameter_named_key_does_not_cost_a_template_its_own_tools(prompters):
    tool = {"type": "function", "function": {"name": "get", "parameters": {"properties": {"key": {"type": "string"}}}}}
    assert not rendered(prompters["SmolLM3"], next(turns([])), [tool]).tools_as_text


@pytest.mark.parametrize(
    "name", ["GLM-4.7-Flash", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "deepseek-ai-DeepSeek-V4", "LFM2.5-8B-A1B"]
)
def test_earlier_reasoning_is_kept_unless_the_request_says_otherwise(prompters, name):
    *_, messages = turns(["answer user"], thinks=True)
    assert THOUGHT.search(rendered(prompters[name], messages, [], enable_thinking=True, thinking=True).text)
    dropped = rendered(prompters[name], messages, [], enable_thinking=True, thinking=True, preserve_reasoning=False)
    assert not THOUGHT.search(dropped.text)


def test_ministral_gets_its_reasoning_as_a_part_of_the_content(prompters):
    *_, messages = turns(["answer user"], thinks=True)
    prompt = rendered(prompters["mistralai-Ministral-3-14B-Reasoning-2512"], messages).text
    assert "[/INST][THINK]THOUGHT3x[/THINK]TEXT2x" in prompt


@pytest.mark.parametrize(
    ("source", "role", "lost"),
    [
        ("{{ messages[-1].content }}", "assistant", r"messages\[0\], whose role is 'user'"),
        (
            "{% for m in messages if m.role != 'critic' %}{{ m.content }}{% endfor %}",
            "critic",
            r"messages\[1\].*critic",
        ),
    ],
)
def test_each_request_of_which_the_template_drops_a_message_is_refused(source, role, lost):
    prompter = Prompter(ByteTokenizer(), 512, source)
    messages = [{"role": each, "content": "Hello"} for each in ("user", role, "user")]
    for _ in range(2):
        with pytest.raises(EchodraftError, match=f"leaves out {lost}"):
            rendered(prompter, messages, [])
    assert rendered(prompter, messages[:1], []).text == "Hello"


@pytest.mark.parametrize("roles", ["system", "system assistant user", "user empty user"])
def test_every_template_takes_a_conversation_of_an_unusual_shape(prompters, roles):
    messages = [
        {"role": "assistant", "content": ""} if role == "empty" else {"role": role, "content": f"TEXT{index}x"}
        for index, role in enumerate(roles.split())
    ]
    for name, prompter in prompters.items():
        assert set(TEXT.findall(rendered(prompter, messages).text)) == set(TEXT.findall(json.dumps(messages))), name
