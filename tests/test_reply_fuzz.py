"""A seeded fuzz of the reply parsers. FUZZ_SCALE=100 makes it a hundred times as long."""

import json
import os
import random
import sys

import pytest
from families import FORMATS, TOOL, call_in, thought_in
from hostile_outputs import fragments_of, hostile_output
from pydantic_core import from_json

from echodraft.chat.events import CallArguments, CallEnd, CallStart, joined
from echodraft.chat.formats import named_format
from echodraft.chat.parsing.parser import Parser
from echodraft.chat.parsing.scanner import Scanner
from echodraft.chat.reply import reply_of

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
WHOLE = 10**9


def events_of(format, text, size, reason="stop"):
    parser = Parser(named_format(format), [TOOL], "")
    events = [event for at in range(0, len(text), size) for event in parser.feed(text[at : at + size])]
    return events + parser.finish(reason)


def check_calls(events):
    """Each call ends before anything else begins. The SDKs parse its arguments after each piece, as is done here."""
    started, arguments = 0, None
    for event in events:
        assert (arguments is not None) == isinstance(event, CallArguments | CallEnd)
        if isinstance(event, CallStart):
            assert (event.index, event.name) == (started, "save")
            started, arguments = started + 1, ""
        elif isinstance(event, CallArguments):
            from_json((arguments := arguments + event.text).encode(), allow_partial=True)
        elif isinstance(event, CallEnd):
            if event.broken:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)
            else:
                json.dumps(dict(from_json(arguments.encode())), allow_nan=False)
            arguments = None
    assert arguments is None


@pytest.mark.parametrize("format", FORMATS)
def test_any_output_gives_sound_events_however_it_is_split(format):
    choose = random.Random(format)
    for _ in range(60 * SCALE):
        text, reason = hostile_output(format, choose), choose.choice(["stop", "length", None])
        whole, split = (events_of(format, text, size, reason) for size in (WHOLE, choose.choice([1, 2, 7])))
        assert joined(split) == joined(whole), text
        check_calls(split)


@pytest.fixture
def work_of(monkeypatch):
    """Count calls of functions, resumed generators among them, and the characters that the scanner copies."""
    counts = {"calls": 0, "characters": 0}

    def counting(method):
        def counted(scanner, argument):
            before, result = scanner._text, method(scanner, argument)
            counts["characters"] += len(result or "") + len(scanner._text) * (scanner._text is not before)
            return result

        return counted

    def count_call(*_):
        counts["calls"] += 1

    def measure(format, text, size):
        counts.update(calls=0, characters=0)
        tracer = sys.gettrace()
        sys.settrace(count_call)
        try:
            reply_of(events_of(format, text, size))
        finally:
            sys.settrace(tracer)
        return dict(counts)

    for name in ("feed", "take", "taken", "rewind"):
        monkeypatch.setattr(Scanner, name, counting(getattr(Scanner, name)))
    return measure


def check_linear(work_of, format, before, repeated, after, size):
    """The short text is longer than any lookahead. Six times as much may take nine times the work, not thirty-six."""
    times = 720 // len(repeated) + 2
    short, long = (work_of(format, before + repeated * times * factor + after, size) for factor in (1, 6))
    assert all(long[kind] <= 9 * short[kind] for kind in short), (before, repeated, after, short, long)


@pytest.mark.parametrize("size", [WHOLE, 16])
@pytest.mark.parametrize(
    ("format", "before", "repeated", "after"),
    [
        ("hermes", "", " ", "a"),
        ("hermes", "<think>a", " ", "b"),
        ("hermes", "<tool_call>", " ", "{"),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"body": "', "a\\n", '"}}'),
        ("qwen-xml", "<function=save>\n", "<parameter=body>\na\n</parameter>\n", "</function>"),
        ("qwen-xml", "<function=save>\n<parameter=body>\n", "</function></tool_call>", "</parameter></function>"),
        ("qwen-xml", "", "<function=save>\n<parameter=body>\na\n</function>\n</tool_call>", ""),
        ("minimax", "", "<invoke name=save><parameter name=body>a</invoke></minimax:tool_call>", ""),
        ("gemma4", "<|tool_call>call:save{body:", "a, ", "}"),
        ("lfm2", "<|tool_call_start|>[save(body='", "a', b", "')]"),
    ],
)
def test_long_outputs_take_linear_work(work_of, format, before, repeated, after, size):
    check_linear(work_of, format, before, repeated, after, size)


@pytest.mark.parametrize("format", FORMATS)
def test_any_part_of_an_output_can_be_repeated_with_linear_work(work_of, format):
    choose, fragments = random.Random(format), fragments_of(format)
    for _ in range(3 * SCALE):
        text = choose.choice(["", thought_in(format, "\0").partition("\0")[0]]) + hostile_output(format, choose)
        text += call_in(format, "a")
        start, end = sorted(choose.sample(range(len(text) + 1), 2))
        repeated = choose.choice([text[start:end], "".join(choose.choices(fragments, k=choose.randint(1, 3)))])
        check_linear(work_of, format, text[:start], repeated, text[end:], choose.choice([WHOLE, 16]))
