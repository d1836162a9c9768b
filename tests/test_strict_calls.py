"""A strict function's calls follow its schema, in every spelling that the parser reads."""

import json

import pytest
from families import FORMATS, SAVE, Actor, acting, call_in, m3_call, template_for, thought_in
from scripted import END, OTHER_END, ByteTokenizer, ScriptedBackend, noise, runtime_on

from echodraft import EchodraftError
from echodraft.chat.formats import named_format
from echodraft.chat.reply import reply_of
from echodraft.chat.request import ChatRequest, Tools

HELLO = [{"role": "user", "content": "Hi"}]
LOOK = {"name": "look", "parameters": {"properties": {"at": {"type": "string"}}, "required": ["at"]}}
FUNCTIONS = [LOOK | {"strict": True}, {"name": "save", "parameters": SAVE, "strict": True}]
TOOLS = Tools([{"type": "function", "function": function} for function in FUNCTIONS])
# The model wants 9 copies, which is over the maximum, and its next choice is 1.
WANTED, HELD = '{"body": "a", "copies": 9}', {"body": "a", "copies": 1}
ENVELOPE = f'{{"name": "save", "arguments": {WANTED}}}'
ARGUMENTS_FIRST = f'{{"arguments": {WANTED}, "name": "save"}}'
K3 = (
    '<|open|>call tool="save" index="1"<|sep|><|open|>argument key="body" type="string"<|sep|>a<|close|>argument<|sep|>'
    '<|open|>argument key="copies" type="number"<|sep|>9<|close|>argument<|sep|><|close|>call<|sep|>'
)
OTHER_SPELLINGS = [
    ("granite", call_in("hermes", "a", 9)),
    ("granite", f"<tool_call>[{ENVELOPE}]"),
    ("granite", f"<tool_call>{ARGUMENTS_FIRST}</tool_call>"),
    ("llama", f"<|python_tag|>{ENVELOPE}"),
    ("llama", '<|python_start|>[save(body="a", copies=9)]<|python_end|>'),
    ("qwen-xml", call_in("qwen-xml", "a", 9).removeprefix("<tool_call>\n")),
    ("deepseek", call_in("deepseek", "a", 9).replace("｜DSML｜", "｜DSML｜ ").replace("function_calls", "calls")),
    ("deepseek", f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>save\n```json\n{WANTED}\n```<｜tool▁call▁end｜>"),
    ("kimi", K3),
    ("minimax", f"<tool_calls>\n{ENVELOPE}\n</tool_calls>"),
    ("minimax", m3_call("<body>a</body><copies>9</copies>")),
]
BARE_SPELLINGS = [
    ENVELOPE,
    ARGUMENTS_FIRST,
    f"\n[{ENVELOPE}]",
    f"```json\n{ENVELOPE}\n```",
    json.dumps(json.loads(ENVELOPE), indent=2),
    f'{{"type": "function", "name": "save", "parameters": {WANTED}}}',
]


def reply_to(format, output):
    runtime = acting(format, actor := Actor())
    actor.answers = [output]
    return reply_of(runtime.submit(ChatRequest(HELLO, 600, parsed=True, tools=TOOLS)).result())


def arguments_in(reply):
    assert reply.content == ""
    return [json.loads(call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize(("format", "output"), OTHER_SPELLINGS)
def test_a_spelling_other_than_the_templates_is_held(format, output):
    assert arguments_in(reply_to(format, output)) == [HELD]


@pytest.mark.parametrize("format", FORMATS)
def test_these_tests_try_every_opener_that_the_parser_reads(format):
    tried = "".join([call_in(format, "a"), *(output for each, output in OTHER_SPELLINGS if each == format)])
    assert [opener for opener in named_format(format).by_opener() if opener not in tried] == []


@pytest.mark.parametrize("format", [each for each in FORMATS if named_format(each).bare_calls])
@pytest.mark.parametrize("thinks", [False, True])
def test_a_call_with_no_opener_is_held(format, thinks):
    for output in BARE_SPELLINGS:
        thought = thought_in(format, "Hm.") if thinks else ""
        assert arguments_in(reply_to(format, thought + output)) == [HELD], output


@pytest.mark.parametrize("format", ["llama", "lfm2"])
def test_a_call_in_python_with_no_opener_is_held(format):
    assert arguments_in(reply_to(format, '[save(body="a", copies=9)]')) == [HELD]


@pytest.mark.parametrize(
    "output",
    [f"<tool_call>[{ENVELOPE}, {ARGUMENTS_FIRST}]", f"<tool_call>{ENVELOPE}\n{ENVELOPE}", f"{ENVELOPE}; {ENVELOPE}"],
)
def test_each_of_several_calls_is_held(output):
    assert arguments_in(reply_to("granite", output)) == [HELD, HELD]


@pytest.mark.parametrize("format", ["granite", "llama"])
@pytest.mark.parametrize("text", ['{"name": "saved games"}', 'Send {"name": "Bob"} to it.', "[1, 2]", "[saves]"])
def test_json_that_is_no_call_stays_free(format, text):
    reply = reply_to(format, text)
    assert (reply.content, reply.tool_calls) == (text, [])


def test_text_may_follow_a_call_with_no_opener():
    reply = reply_to("hermes", f"{ENVELOPE}\nDone.")
    assert ([json.loads(call.arguments) for call in reply.tool_calls], reply.content) == ([HELD], "Done.")


def test_a_call_that_showed_too_late_to_be_held_is_checked():
    output = f'{{"id": 1, "name": "save", "arguments": {WANTED}}}'
    with pytest.raises(EchodraftError, match=r"'save' breaks the keyword 'maximum' .* at \$\.copies"):
        reply_to("granite", output)
    assert arguments_in(reply_to("granite", output.replace("9", "1"))) == [HELD]


@pytest.mark.parametrize(
    ("before", "piece", "after"),
    [
        ("<tool_call", ">!", f">[{ENVELOPE}]"),
        ("<tool_call", '>[{"', f">[{ENVELOPE}]"),
        ('{"name": "save', '"}', f'", "arguments": {WANTED}}}'),
    ],
)
def test_a_token_that_runs_from_the_opener_into_the_call_is_held(monkeypatch, before, piece, after):
    monkeypatch.setattr(ByteTokenizer, "pieces", (*ByteTokenizer.pieces[:-1], piece.encode()))

    def logits(history):
        row = noise(history) / 10
        output = b"".join(ByteTokenizer.pieces[token] for token in history[history.index(1) + 1 :])
        row[[*(before + after).encode()[len(output) :], END][0]] = 20
        row[ord("1")] += 5
        row[OTHER_END] = 30 if output == before.encode() else -30
        return row

    backend = ScriptedBackend(logits, max_rows=4096)
    runtime = runtime_on(backend, chat_template=template_for("granite"), chat_format="granite")
    events = runtime.submit(ChatRequest(HELLO, 200, parsed=True, tools=TOOLS, draft=False)).result()
    assert arguments_in(reply_of(events)) == [HELD]


def test_a_strict_functions_pattern_is_refused_by_its_place():
    body = {"type": "string", "pattern": "^(?!-)a$"}
    function = {"name": "save", "parameters": {"properties": {"body": body}}, "strict": True}
    request = ChatRequest(HELLO, tools=Tools([{"type": "function", "function": function}]))
    with pytest.raises(EchodraftError, match=r"'save' cannot be enforced at properties\.body\.pattern: look-around"):
        acting("qwen-xml", Actor()).prepare(request)
