"""ReplyParser, against the outputs that the canitoolcall package has recorded, and against damaged ones."""

import json
import random

import pytest
from canitoolcall.fixtures import default_fixtures_dir, load_family

from echodraft import EchodraftError, ReplyParser
from echodraft.chat.events import CallArguments, CallEnd

FAMILIES = {"qwen3-hermes": "hermes", "qwen3-xml": "qwen-xml"}
RECORDED = [
    json.loads(line)
    for path in sorted(default_fixtures_dir().glob("*/*.jsonl"))
    for line in path.read_bytes().splitlines()
]
MISSES = {
    "gpt-oss/llamacpp-builtin-python-recipient": "a call of a tool that was not offered is kept as text",
    "kimi/k2i-vllm-noise-between-markers": "text between calls is kept",
}
NOTE = {"type": "function", "function": {"name": "note", "parameters": {"properties": {"body": {"type": "string"}}}}}


def parser_for(case):
    prompt = case.get("generation_prompt")
    if prompt is None:
        model = load_family(case["family"]).reference_for(case["models"][0])
        prompt = (model and model.default_generation_prompt) or ""
    return ReplyParser(FAMILIES.get(case["family"], case["family"]), case["tools"], prompt)


def parsed(parser, text, size):
    for at in range(0, len(text), size):
        parser.feed(text[at : at + size])
    return parser.finish()


def is_right(case):
    whole, *split = (parsed(parser_for(case), case["raw_output"], size) for size in (10**6, 1, 7))
    assert split == [whole, whole], case["id"]
    if not (expected := case.get("expected")):
        return not whole.tool_calls
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in whole.tool_calls]
    texts = [(expected[key] or "").strip() for key in ("content", "reasoning_content")]
    return [whole.content.strip(), whole.reasoning, calls] == [*texts, expected["tool_calls"]]


def test_recorded_outputs_however_they_are_split():
    assert len(RECORDED) == 469
    assert {case["id"] for case in RECORDED if not is_right(case)} == MISSES.keys()


def test_a_call_that_is_cut_off_anywhere_is_never_whole():
    for case in random.Random(0).sample([case for case in RECORDED if len(case["raw_output"]) < 400], 60):
        text = case["raw_output"]
        calls = parsed(parser_for(case), text, 10**6).tool_calls
        for end in range(0, len(text), 3):
            found = parsed(parser_for(case), text[:end], 10**6).tool_calls
            assert found == calls[: len(found)], (case["id"], end)


def test_damaged_outputs_raise_nothing_and_do_not_depend_on_the_split():
    choose = random.Random(1)
    for case in choose.choices([case for case in RECORDED if 0 < len(case["raw_output"]) < 600], k=300):
        text = case["raw_output"]
        for _ in range(choose.randint(1, 3)):
            start, other = choose.randrange(len(text) + 1), choose.randrange(len(text) + 1)
            insert = choose.choice(["", text[other : other + 25], *'"\\{[]}<\n', "[" * 2000])
            text = text[:start] + insert + text[start + choose.randrange(12) :]
        whole = parsed(parser_for(case), text, 10**6)
        assert parsed(parser_for(case), text, 3) == whole, (case["id"], text)
        assert all(isinstance(json.loads(call.arguments), dict) for call in whole.tool_calls)


@pytest.mark.parametrize(
    ("format", "opening"),
    [
        ("hermes", '<tool_call>\n{"name": "note", "arguments": {"body": "'),
        ("qwen-xml", "<tool_call>\n<function=note>\n<parameter=body>\n"),
        ("glm", "<tool_call>note<arg_key>body</arg_key><arg_value>"),
        ("gemma4", '<|tool_call>call:note{body:<|"|>'),
        ("gpt-oss", '<|channel|>commentary to=functions.note<|message|>{"body": "'),
    ],
)
def test_arguments_stream_as_they_are_written(format, opening):
    events = ReplyParser(format, [NOTE]).feed(opening + "one\ntwo!")
    assert "".join(event.text for event in events if isinstance(event, CallArguments)) == '{"body": "one\\ntwo'
    assert CallEnd(0) not in events


def test_a_value_may_quote_its_own_closer():
    body = "close it with </parameter>, and\n</function> after"
    text = f"<tool_call>\n<function=note>\n<parameter=body>\n{body}\n</parameter>\n</function>\n</tool_call>"
    assert json.loads(parsed(ReplyParser("qwen-xml", [NOTE]), text, 2).tool_calls[0].arguments) == {"body": body}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("llama", r"<|python_start|>[note(patterns=['\d+'])]<|python_end|>"),
        ("glm", r"<tool_call>note<arg_key>patterns</arg_key><arg_value>['\d+']</arg_value></tool_call>"),
    ],
)
def test_an_escape_that_python_does_not_know_is_kept_without_a_warning(format, text):
    assert json.loads(parsed(ReplyParser(format, [NOTE]), text, 2).tool_calls[0].arguments) == {"patterns": [r"\d+"]}


@pytest.mark.parametrize(("arguments", "cause"), [(("chatml",), "one of deepseek"), (("glm", [{}]), "has a name")])
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(EchodraftError, match=cause):
        ReplyParser(*arguments)
