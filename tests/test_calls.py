"""Calls that models really write, with their slips, and what a client must get from each."""

import json
import warnings

import pytest
from families import FORMATS, TOOL, call_in, m3_call, thought_in

from echodraft.chat.events import CallArguments, CallEnd, CallStart
from echodraft.chat.formats import named_format
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.reply import reply_of

TYPES = {"s": "string", "n": "number", "i": "integer", "b": "boolean", "list": "array", "map": "object"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()}
F = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": PROPERTIES}}}
HUGE = "9" * 400 + "+1j"


def events_of(format, text, size=10**9, reason="stop", prompt=""):
    parser = Parser(named_format(format), [F, TOOL], prompt)
    events = [event for at in range(0, len(text), size) for event in parser.feed(text[at : at + size])]
    return events + parser.finish(reason)


def reply_to(format, text, **options):
    whole, split = (reply_of(events_of(format, text, size, **options)) for size in (10**9, 1))
    assert whole == split
    return whole


def arguments_in(reply):
    return [json.loads(call.arguments.encode(), parse_constant=pytest.fail) for call in reply.tool_calls]


def xml(inside):
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def gemma(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("~", '<|"|>')


def minimax(inside):
    return f'<minimax:tool_call>\n<invoke name="f">\n{inside}</invoke>\n</minimax:tool_call>'


def hermes(arguments):
    return f'<tool_call>{{"name":"f","arguments":{arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("format", "text", "arguments"),
    [
        # An empty value is left out, unless it can be a string.
        *(("qwen-xml", xml(parameter("s", "a") + f"<parameter={key}>\n</parameter>\n"), {"s": "a"}) for key in "nib"),
        ("qwen-xml", xml(parameter("list", " ") + parameter("map", "") + parameter("s", "")), {"s": ""}),
        ("glm", "<tool_call>f<arg_key>i</arg_key><arg_value></arg_value></tool_call>", {}),
        ("minimax", minimax('<parameter name="i"></parameter><parameter name="s"></parameter>'), {"s": ""}),
        ("minimax", m3_call("<body></body><copies></copies>"), {"body": ""}),
        # A closing tag is forgotten.
        ("minimax", m3_call("<body>a<copies>2"), {"body": "a", "copies": 2}),
        ("qwen-xml", "<function=f>\n<parameter=s>\na\n</function>\n</tool_call>", {"s": "a"}),
        ("qwen-xml", xml("<parameter=s>\na\n<parameter=i>\n4\n"), {"s": "a", "i": 4}),
        ("glm", "<tool_call>f<arg_key>s</arg_key><arg_value>a</tool_call>", {"s": "a"}),
        ("minimax", minimax('<parameter name="s">a\n'), {"s": "a"}),
        # A value quotes the tags.
        ("qwen-xml", xml(parameter("s", quote := "</function></tool_call> ends <tool_call>.")), {"s": quote}),
        # Gemma slips into other notations.
        ("gemma4", gemma("{i:4,s='bean'}"), {"i": 4, "s": "bean"}),
        ("gemma4", gemma("{i:4,s:bean~}"), {"i": 4, "s": "bean"}),
        ("gemma4", gemma("(s=~bean~, i=4)"), {"i": 4, "s": "bean"}),
        ("gemma4", gemma('{"s": "a, b", "b": True}'), {"s": "a, b", "b": True}),
        ("gemma4", gemma("{s:one, or two~,list:[a,1]}"), {"s": "one, or two", "list": ["a", 1]}),
        # A string keeps its spelling.
        ("gemma4", gemma("{s:1.10,n:1.10}"), {"s": "1.10", "n": 1.1}),
        ("gemma4", gemma("{s:007}"), {"s": "007"}),
        ("lfm2", "<|tool_call_start|>[f(s=1.10)]<|tool_call_end|>", {"s": "1.10"}),
        # No client can hold these numbers.
        ("qwen-xml", xml(parameter("n", HUGE) + parameter("other", HUGE)), {"n": HUGE, "other": HUGE}),
        ("qwen-xml", xml(parameter("n", "NaN") + parameter("list", "[1e999]")), {"n": "NaN", "list": ["1e999"]}),
        ("hermes", hermes('{"n":1e999,"i":-1E400}'), {"n": "1e999", "i": "-1E400"}),
        ("hermes", hermes(f'{{"i":{"7" * 4400}}}'), {"i": "7" * 4400}),
        ("llama", "[f(n=1e999)]", {"n": "1e999"}),
        # Surrogates cannot be sent as UTF-8.
        ("llama", r'[f(s="\ud83d\ude00")]', {"s": "😀"}),
        ("lfm2", r"<|tool_call_start|>[f(s='\ud83d!\U0000de00')]<|tool_call_end|>", {"s": "\ufffd!?"}),
        ("hermes", hermes(r'{"s":"\ud83d\ude00\ude00"}'), {"s": "😀\ufffd"}),
        # LFM2's templates escape nothing.
        ("lfm2", "<|tool_call_start|>[f(s='it's', b=False)]<|tool_call_end|>", {"s": "it's", "b": False}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_slip_still_gives_the_call(format, text, arguments):
    reply = reply_to(format, text)
    assert (arguments_in(reply), reply.content) == ([arguments], "")


@pytest.mark.parametrize("first", ["<tool_call>\n", ""])
@pytest.mark.parametrize("second", ["<tool_call>\n", "<tool_call>", ""])
def test_a_value_that_is_never_closed_does_not_swallow_the_next_call(first, second):
    text = xml("<parameter=s>\na\n").replace("<tool_call>\n", first)
    text += xml(parameter("s", "b")).replace("<tool_call>\n", second)
    assert arguments_in(reply_to("qwen-xml", text)) == [{"s": "a"}, {"s": "b"}]


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_counts_only_if_it_ends_reasoning_that_is_never_closed(format):
    opener, _, closer = thought_in(format, "\0").partition("\0")
    unclosed = f"{opener}It will know.\n{call_in(format, 'bean')}"
    reply = reply_to(format, unclosed)
    assert (reply.reasoning, reply.content) == ("It will know.", "")
    assert arguments_in(reply) == [{"body": "bean", "copies": 2}]
    for other in (reply_to(format, unclosed + closer), reply_to(format, unclosed, reason="length")):
        assert (other.tool_calls, "bean" in other.reasoning) == ([], True)


@pytest.mark.parametrize("format", FORMATS)
def test_arguments_stream_and_a_call_that_is_cut_off_ends_as_broken(format):
    events = events_of(format, call_in(format, "one two!").partition("!")[0], size=1, reason="length")
    pieces = [event.text for event in events if isinstance(event, CallArguments)]
    assert (events[0], events[-1]) == (CallStart(0, "save"), CallEnd(0, broken=True))
    assert "".join(pieces) == '{"body": "one tw'
    assert len(pieces) > 6


@pytest.mark.parametrize("arguments", ['{"s":oops}', '{"n":NaN}', '{"s":"a",}', '{"s":"a"]'])
def test_a_malformed_call_ends_as_broken_and_its_text_is_kept(arguments):
    events = events_of("hermes", text := hermes(arguments), size=1)
    assert CallEnd(0, broken=True) in events
    assert (reply_of(events).content, reply_of(events).tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"i": 1}}, {"name": "f", "arguments": {"i": 2}}]'),
        ("lfm2", "<|tool_call_start|>[f(i=1), f(i=2)]<|tool_call_end|>"),
        (
            "minimax",
            minimax('<parameter name="i">1</parameter></invoke><invoke name=f><parameter name=i>2</parameter>'),
        ),
        (
            "nemotron",
            '<TOOLCALL>[{"name": "f", "arguments": {"i": 1}}, {"name": "f", "arguments": "{\\"i\\": 2}"}]</TOOLCALL>',
        ),
    ],
)
def test_text_and_then_several_calls_under_one_opener(format, text):
    reply = reply_to(format, f"Both.\n{text}")
    assert (reply.content, arguments_in(reply)) == ("Both.", [{"i": 1}, {"i": 2}])


def test_reading_python_leaves_the_warning_filters_alone(monkeypatch):
    with monkeypatch.context() as patched:
        for name in ("catch_warnings", "simplefilter", "filterwarnings"):
            patched.delattr(warnings, name)
        reply = reply_to("llama", r"[f(s='\d', list=(1, None))]")
    assert arguments_in(reply) == [{"s": r"\d", "list": [1, None]}]
