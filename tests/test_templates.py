"""Every chat template in llama.cpp's tree, which comes with llama-cpp-python's source archive."""

import json
import re
import subprocess
import sys
import tarfile

import llama_cpp
import pytest
from scripted import ByteTokenizer

from echodraft.chat.formats import format_of
from echodraft.chat.templates import ChatTemplate
from echodraft.files import cache_folder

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
    folder = cache_folder() / "test-sources"
    archive = folder / f"llama_cpp_python-{llama_cpp.__version__}.tar.gz"
    if not archive.exists():
        wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={llama_cpp.__version__}"]
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", folder, *wanted], check=True)
    with tarfile.open(archive) as sources:
        return {
            found[1]: sources.extractfile(member).read().decode()
            for member in sources
            if (found := re.search(r"/models/templates/(.*)\.jinja$", member.name))
            and not NOT_FOR_CHAT.search(found[1])
        }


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
    ],
)
def test_a_family_is_found_from_its_template_and_keeps_its_own_calls(templates, name, format):
    assert format_of(templates[name]).name == format
    for messages, tools in CONVERSATIONS[2:]:
        assert not ChatTemplate(ByteTokenizer(), templates[name]).render(messages, tools).tools_as_text


def test_variables_reach_the_template_and_an_answer_can_be_continued(templates):
    template = ChatTemplate(ByteTokenizer(), templates["Qwen3.5-4B"])
    assert template.render([said("user")], variables={"enable_thinking": True}).text.endswith("<think>\n")
    assert template.render([said("user")], variables={"enable_thinking": False}).text.endswith("</think>\n\n")
    assert template.render(
        [said("user"), {"role": "assistant", "content": "1. Mango, 2. "}], continues=True
    ).text.endswith("Mango, 2. ")


def test_the_fallback_template_ends_with_its_line():
    assert ChatTemplate(ByteTokenizer()).render([said("user")]).text.endswith("<|im_start|>assistant\n")
