"""The chat layer: from a model's tokens to events, and the grammars that hold it to a family's syntax."""

import json
from pathlib import Path

import jsonschema
import pytest
from families import FORMATS, SAVE, TOOL, Actor, acting, call_in, thought_in
from scripted import END, OTHER_END, ByteTokenizer, Rig, knowing, says

from echodraft import EchodraftError, ReplyParser, _core
from echodraft.chat.completion import steps_of
from echodraft.chat.infill import Infill
from echodraft.chat.reply import ToolCall, reply_of
from echodraft.chat.request import ChatRequest, Tools
from echodraft.chat.respellings import respellings
from echodraft.chat.templates import chat_template
from echodraft.chat.text_stream import StopRules
from echodraft.drafting.lookup import Lookup
from echodraft.tools.measure.replay import Trace, cost_curve, replay_traces

LOOK = Tools([{"type": "function", "function": {"name": "look"}}])
CALL = '{"name": "look", "arguments": {"at": "é"}}'
PARSED = ToolCall("look", '{"at": "é"}')
HELLO = [{"role": "user", "content": "Hi"}]


def tokens_of(text):
    """[TOOL_CALLS] is a control token, as in Mistral's vocabularies, so it adds no text of its own."""
    return [OTHER_END if byte == 0 else byte for byte in text.replace("[TOOL_CALLS]", "\0").encode()]


@pytest.mark.parametrize("drafted", [0, 32])
@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        (f"Sure. \n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "", "Sure.", [PARSED] * 2),
        (f"<tool_call>{CALL}</tool_call>\nAnd:\n<tool_call>{CALL}</tool_call>", "", "And:", [PARSED] * 2),
        (f"<tool_call>[{CALL}]</tool_call>", "", "", [PARSED]),
        (f"I will look.[TOOL_CALLS] [{CALL}]", "", "I will look.", [PARSED]),
        (f" {CALL.replace('arguments', 'parameters')}", "", "", [PARSED]),
        (f"```json\n{CALL}\n```", "", "", [PARSED]),
        (f"[1] first <tool_call>{CALL}", "", "[1] first", [PARSED]),
        (f"<think>\nNot <tool_call>{CALL}\n</think>\n\nNo.", f"Not <tool_call>{CALL}", "No.", []),
        (f"<think>A <tool_call> now.</think><tool_call>{CALL}", "A <tool_call> now.", "", [PARSED]),
        *(
            (text, "", text, [])
            for text in (
                "a < b <tool_cal ",
                f"Say {CALL}",
                "<tool_call>{oops",
                '{"name": "a"}',
                "[]",
                "<thin",
                CALL[:-4],
            )
        ),
    ],
)
def test_events_do_not_depend_on_how_passes_fall(drafted, output, reasoning, text, calls, monkeypatch):
    monkeypatch.setattr(ByteTokenizer, "names", (*ByteTokenizer.names[:-1], "[TOOL_CALLS]"))
    answer = [*tokens_of(output), END]
    rig = Rig(says(b"Hi", answer))
    rig.run(b"Hi", knowing(answer, drafted), tools=LOOK, parsed=True)
    reply = reply_of(rig.events)
    assert (reply.reasoning, reply.content, reply.tool_calls, rig.events[-1].called) == (
        reasoning,
        text,
        calls,
        bool(calls),
    )


def reply_to(format, answer, **options):
    actor = Actor()
    actor.answers.append(answer)
    runtime = acting(format, actor)
    events = runtime.submit(ChatRequest(HELLO, 600, parsed=True, **options)).result()
    return reply_of(events), bytes(step.token for step in steps_of(events)).decode()


def strictly(schema=SAVE):
    return {"type": "function", "function": {"name": "save", "parameters": schema, "strict": True}}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tools", [Tools([TOOL], "required"), Tools([strictly()])], ids=["required", "strict"])
def test_a_grammar_starts_after_the_thinking_and_speaks_the_familys_syntax(format, tools):
    thought = f"Not {call_in('hermes', 'this', 77)}"
    reply, written = reply_to(format, thought_in(format, thought) + call_in(format, 'say "a"\nor b', 9), tools=tools)
    assert written == thought_in(format, thought) + call_in(format, 'say "a"\nor b', 1)  # 9 is over the maximum
    assert reply.reasoning == thought
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [{"body": 'say "a"\nor b', "copies": 1}]


@pytest.mark.parametrize("format", FORMATS)
def test_a_strict_tool_leaves_text_free_and_a_schema_leaves_thinking_free(format):
    opener = "<|channel|>final<|message|>" * (format == "gpt-oss")
    assert reply_to(format, f"{opener}No need.", tools=Tools([strictly()]))[0].content == "No need."
    reply, _ = reply_to(format, thought_in(format, "Hm.") + opener + '{"body": "a", "copies": 9}', schema=SAVE)
    assert reply.reasoning == "Hm."
    jsonschema.validate(json.loads(reply.content), SAVE)


def test_a_strict_tool_holds_a_call_that_lacks_its_outer_tag():
    reply, _ = reply_to(
        "qwen-xml", call_in("qwen-xml", "a", 9).removeprefix("<tool_call>\n"), tools=Tools([strictly()])
    )
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [{"body": "a", "copies": 1}]


NESTED = {
    "type": "object",
    "$defs": {"tag": {"enum": ["x", "y"]}},
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "extra": {"type": "object"},
        "note": {"type": ["string", "null"], "maxLength": 3},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "tags"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("format", "answer"),
    [
        (
            "gemma4",
            '<|tool_call>call:save{code:<|"|>az<|"|>,extra:{a:[1]},note:null,tags:[<|"|>x<|"|>,<|"|>q<|"|>]}<tool_call|>',
        ),
        (
            "glm",
            '<tool_call>save<arg_key>code</arg_key><arg_value>az</arg_value><arg_key>tags</arg_key><arg_value>["q"]</arg_value></tool_call>',
        ),
    ],
)
def test_nested_schemas_hold_where_arguments_are_not_json(format, answer):
    (call,) = reply_to(format, answer, tools=Tools([strictly(NESTED)]))[0].tool_calls
    jsonschema.validate(json.loads(call.arguments), NESTED)


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
def test_a_keyword_that_cannot_be_enforced_is_an_error_only_if_the_tool_is_strict(format):
    tool = strictly(SAVE | {"properties": SAVE["properties"] | {"body": {"type": "string", "pattern": "^(?!-)a$"}}})
    with pytest.raises(EchodraftError, match="function 'save'"):
        reply_to(format, "", tools=Tools([tool]))
    del tool["function"]["strict"]
    assert reply_to(format, call_in(format, "a"), tools=Tools([tool], "required"))[0].tool_calls


@pytest.mark.parametrize("format", FORMATS)
def test_drafts_follow_a_file_into_a_call(tokenizer, format):
    source, curve = Path(chat_template.__file__).read_text(), _core.CostCurve(cost_curve("flat", 64))

    def tokens_a_pass(output, references=()):
        trace = Trace(tokenizer.encode(source), tokenizer.encode(output), None, [*map(tokenizer.encode, references)])
        return replay_traces(Lookup(tokenizer=tokenizer), curve, [trace]).report(curve.times)["tokens_per_pass"]

    parser = ReplyParser(format, [TOOL])
    parser.feed(written := call_in(format, source))
    assert json.loads(parser.finish().tool_calls[0].arguments)["body"] == source
    # What surrounds the file is the same few passes whatever its length, so the copy is given it too.
    plain = call_in(format, "") + source
    assert tokens_a_pass(written, respellings([source], writes_json=True)) >= 0.9 * tokens_a_pass(plain)


def test_nearby_files_are_in_the_infill_prompt_while_they_fit_and_are_drafted_from_anyway(monkeypatch):
    monkeypatch.setattr(ByteTokenizer, "infill_tokens", {"prefix": 1, "suffix": 2, "middle": 3})
    far, near = "def far(): return 'a quick brown fox'" * 9, "near = 1"
    prompt = b"near = 1\n\n\x01def \x02end\x03"
    result = Rig(says(prompt, far[4:37].encode()), n_ctx=100).run(
        Infill("def ", "end", [("a", far), ("b", near)]), max_tokens=33
    )
    assert (result.text, result.stats.prompt_tokens) == (far[4:37], len(prompt))
    assert result.stats.accepted > 20


def test_a_line_that_is_indented_less_ends_the_output():
    rig = Rig(says(b"a", b"x\n    y\n\n    z\n  w\n"))
    assert rig.run(b"a", stops=StopRules(least_indent=4)).text == "x\n    y\n\n    z"
