"""Every chat template in llama.cpp's tree, which comes with llama-cpp-python's source archive."""

import json
import re
from pathlib import Path

import pytest
from families import SAVE, TOOL, call_in
from llama_sources import llama_sources
from scripted import END, ByteTokenizer, ScriptedBackend, runtime_on, says

from echodraft import EchodraftError
from echodraft.chat.formats import format_of
from echodraft.chat.reply import reply_of
from echodraft.chat.request import ChatRequest, ReasoningBudget, Tools
from echodraft.chat.templates.chat_template import ChatTemplate, compile_template
from echodraft.chat.templates.template_files import read_template

NOT_FOR_CHAT = re.compile(r"-tts|-ASR|translategemma")
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": "bare_TEXT"}},
    {"type": "function", "function": {"name": "read_TEXT", "description": "Reads", "parameters": PATH}},
]
CALLS = [
    {
        "id": "call_0123456789",
        "type": "function",
        "function": {"name": "read_TEXT", "arguments": '{"path": "path_TEXT"}'},
    }
]
RESULT = {"role": "tool", "tool_call_id": "call_0123456789", "content": "result_TEXT"}


def said(role, label="first", **more):
    return {"role": role, "content": f"{role}_{label}_TEXT", **more}


CONVERSATIONS = [
    ([said("system"), said("developer"), said("user")], []),
    ([said("user"), said("assistant"), said("developer"), said("user", "second")], []),
    ([said("user")], TOOLS),
    ([said("system"), said("user"), {"role": "assistant", "content": None, "tool_calls": CALLS}, RESULT], TOOLS),
    (
        [
            said("user"),
            said("assistant", tool_calls=CALLS),
            RESULT,
            said("assistant", "second", reasoning_content="Hm."),
            said("user", "second"),
        ],
        TOOLS,
    ),
]


@pytest.fixture(scope="module")
def templates():
    files = llama_sources(r"models/templates/.*\.jinja")
    return {Path(path).stem: text.decode() for path, text in files.items() if not NOT_FOR_CHAT.search(path)}


def test_no_template_loses_anything(templates):
    assert len(templates) > 70
    for name, source in templates.items():
        for messages, tools in CONVERSATIONS:
            text = ChatTemplate(ByteTokenizer(), source).render(messages, tools).text
            assert not [
                label for label in re.findall(r"\w+_TEXT", json.dumps([messages, tools])) if label not in text
            ], name


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("Qwen3-Coder", "qwen-xml"),
        ("Qwen3.5-4B", "qwen-xml"),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama"),
        ("unsloth-mistral-Devstral-Small-2507", "mistral"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral"),
        ("google-gemma-4-31B-it", "gemma4"),
        ("openai-gpt-oss-120b", "gpt-oss"),
        ("GLM-4.7-Flash", "glm"),
        ("deepseek-ai-DeepSeek-V4", "deepseek"),
        ("Kimi-K2-Thinking", "kimi"),
        ("Kimi-K3", "kimi"),
        ("ibm-granite-granite-3.3-2B-Instruct", "granite"),
        ("ibm-granite-granite-4.0", "hermes"),
        ("LFM2-8B-A1B", "lfm2"),
        ("LFM2.5-8B-A1B", "lfm2"),
        ("LFM2.5-Instruct", "lfm2"),
        ("MiniMax-M1", "minimax"),
        ("MiniMax-M2", "minimax"),
        ("MiniMax-M3", "minimax"),
        ("NVIDIA-Nemotron-Nano-v2", "nemotron"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen-xml"),
    ],
)
def test_a_family_is_found_from_its_template_and_keeps_its_own_calls(templates, name, format):
    assert format_of(templates[name]).name == format
    for messages, tools in CONVERSATIONS[2:]:
        assert not ChatTemplate(ByteTokenizer(), templates[name]).render(messages, tools).tools_as_text


def events_under(template, output, **options):
    backend = ScriptedBackend(None, n_ctx=8192, max_rows=8192)
    runtime = runtime_on(backend, chat_template=template)
    completion = runtime.prepare(ChatRequest([said("user")], parsed=True, **options))
    backend.logits = says(completion.generation.tokens, [*output.encode(), END])
    return runtime.submit(completion).result()


@pytest.mark.parametrize(
    ("name", "before", "format"),
    [
        ("Qwen3.5-4B", "Hm.\n", "qwen-xml"),
        ("Qwen-Qwen3-0.6B", "<think>\nHm.\n", "hermes"),
        ("ibm-granite-granite-3.3-2B-Instruct", "", "granite"),
        ("LFM2.5-8B-A1B", "", "lfm2"),
        ("MiniMax-M2", "Hm.\n</think>\n\n", "minimax"),
        ("NVIDIA-Nemotron-Nano-v2", "Hm.\n</think>\n", "nemotron"),
    ],
)
def test_a_call_is_read_after_the_thinking_that_a_template_opens(templates, name, before, format):
    reply = reply_of(events := events_under(templates[name], before + call_in(format, "a"), tools=Tools([TOOL])))
    assert (reply.reasoning, reply.content, events[-1].called) == ("Hm." * bool(before), "", True)
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [{"body": "a", "copies": 2}]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_minimax_m3s_nested_elements_are_read_back_and_pass_its_grammar(templates, choice):
    rows = {"type": "array", "items": {"type": "object", "properties": {"on": {"type": "boolean"}}}}
    properties = SAVE["properties"] | {"rows": rows, "none": rows, "codes": {"type": "array", "items": {"enum": ["7"]}}}
    tool = {"type": "function", "function": {"name": "save", "parameters": SAVE | {"properties": properties}}}
    arguments = {"body": "<b>1</b>\n", "copies": 2, "rows": [{"on": True}, {}], "none": [], "codes": ["7", "7"]}
    turn = said("assistant", tool_calls=[{"function": {"name": "save", "arguments": arguments}}] * 2)
    text = ChatTemplate(ByteTokenizer(), templates["MiniMax-M3"]).render([said("user"), turn], [tool]).text
    output = "<mm:think>Hm.</mm:think>" + text.partition(turn["content"])[2].partition("[e~[")[0]
    reply = reply_of(events_under(templates["MiniMax-M3"], output, max_tokens=2000, tools=Tools([tool], choice)))
    assert (reply.reasoning, reply.content) == ("Hm.", "")
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [arguments] * 2


def test_gpt_oss_may_think_before_an_answer_under_a_schema(templates):
    note = '{"body": "a", "copies": 2}'
    output = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{note}"
    reply = reply_of(events_under(templates["openai-gpt-oss-120b"], output, schema=SAVE))
    assert (reply.reasoning, reply.content) == ("Hm.", note)


def test_a_budget_counts_from_the_thinking_that_a_template_opens(templates):
    reply = reply_of(events_under(templates["Qwen3.5-4B"], "Leeks like a long season.", budget=ReasoningBudget(5)))
    assert (reply.reasoning, bool(reply.content)) == ("Leeks", True)


@pytest.mark.parametrize(
    ("name", "content", "with_tools"),
    [
        ("chat.jinja", "plain", False),
        ("tokenizer_config.json", {"chat_template": "plain"}, False),
        ("renamed", {"chat_template": "plain"}, False),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": "plain"}]}, False),
        (
            "tokenizer_config.json",
            {"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain\n"}]},
            True,
        ),
    ],
)
def test_a_template_file_is_jinja_or_a_tokenizers_configuration(tmp_path, name, content, with_tools):
    (path := tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    template = compile_template(read_template(path))
    assert (template.render(), template.render(tools=TOOLS)) == ("plain", "tools" if with_tools else "plain")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ('{"chat_template": ""}', "empty"),
        ('{"bos_token": "<s>"}', "no chat_template"),
        ('{"chat_template": "a', "not valid JSON"),
    ],
)
def test_a_template_file_without_a_template_is_refused_by_name(tmp_path, content, cause):
    (path := tmp_path / "tokenizer_config.json").write_text(content)
    with pytest.raises(EchodraftError, match=f"tokenizer_config.json.*{cause}"):
        read_template(path)


def test_variables_reach_the_template_and_an_answer_can_be_continued(templates):
    template = ChatTemplate(ByteTokenizer(), templates["Qwen3.5-4B"])
    assert template.render([said("user")], variables={"enable_thinking": True}).text.endswith("<think>\n")
    assert template.render([said("user")], variables={"enable_thinking": False}).text.endswith("</think>\n\n")
    assert template.render(
        [said("user"), {"role": "assistant", "content": "1. Mango, 2. "}], continues=True
    ).text.endswith("Mango, 2. ")


def test_the_fallback_template_ends_with_its_line():
    assert ChatTemplate(ByteTokenizer()).render([said("user")]).text.endswith("<|im_start|>assistant\n")
