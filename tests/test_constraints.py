"""What holds a model beside its grammar: thinking budgets, forbidden calls, bounded digits and the final check."""

import json
import re

import numpy as np
import pytest
from families import FORMATS, SAVE, TOOL, Actor, acting, call_in, template_for, thought_in
from scripted import END, SIZE, Rig, ScriptedBackend, runtime_on, says

from echodraft import EchodraftError
from echodraft.chat.completion import steps_of
from echodraft.chat.formats import named_format
from echodraft.chat.reply import reply_of
from echodraft.chat.request import ChatRequest, ReasoningBudget, Tools

HELLO = [{"role": "user", "content": "Hi"}]


def wishing(wish):
    """A model that writes the first byte of `wish(output so far)`, and ends when that is empty."""

    def logits(history):
        row = np.linspace(1, 0, SIZE, dtype=np.float32)
        row[[*b'",]}']] = 2
        if 1 in history:
            row[[*wish(bytes(history[history.index(1) + 1 :])), END][0]] = 40
        return row

    return logits


def thinking_forever(format, answer, thought="hm", **options):
    """Ask a model that answers only once its thinking has been closed for it."""
    opener, closer = (marker.encode() for marker in named_format(format).reasoning[0])

    def wish(output):
        _, closed, after = output.partition(closer)
        return answer.encode()[len(after) :] if closed else (opener + thought.encode() * 200)[len(output) :]

    runtime = runtime_on(ScriptedBackend(wishing(wish)), chat_template=template_for(format), chat_format=format)
    return reply_of(runtime.submit(ChatRequest(HELLO, 300, parsed=True, **options)).result())


@pytest.mark.parametrize("format", FORMATS)
def test_thinking_is_closed_when_its_budget_is_spent_and_the_answer_follows(format):
    opener, note = named_format(format).answer_opener, '{"body": "a", "copies": 1}'
    reply = thinking_forever(format, f"{opener}In March.", budget=ReasoningBudget(20))
    assert (reply.reasoning, reply.content) == ("hm" * 10, "In March.")
    reply = thinking_forever(format, opener + note, budget=ReasoningBudget(2), schema=SAVE)
    assert (reply.reasoning, reply.content) == ("hm", note)
    reply = thinking_forever(format, call_in(format, "a"), budget=ReasoningBudget(0), tools=Tools([TOOL], "required"))
    assert (reply.reasoning, json.loads(reply.tool_calls[0].arguments)["body"]) == ("", "a")


def test_a_budget_never_cuts_a_character_in_two():
    assert thinking_forever("hermes", "Yes.", thought="é", budget=ReasoningBudget(3)).reasoning == "éé"


def test_a_budget_leaves_a_model_alone_that_closes_its_thinking_in_time():
    runtime = acting("hermes", actor := Actor())
    actor.answers = [answer := "<think>ab</think>Write <think> first, and then much more."]
    events = runtime.submit(ChatRequest(HELLO, budget=ReasoningBudget(5))).result()
    assert bytes(step.token for step in steps_of(events)).decode() == answer


@pytest.mark.parametrize("format", FORMATS)
def test_under_tool_choice_none_the_prompt_keeps_its_tools_and_no_call_begins(format):
    runtime, replies = acting(format, actor := Actor()), []
    opener = "<|python_tag|>" * (format == "llama")
    actor.answers = [thought_in(format, "Hm.") + opener + call_in(format, "a")] * 2
    for choice in ("auto", "none"):
        events = runtime.submit(ChatRequest(HELLO, 400, parsed=True, tools=Tools([TOOL], choice))).result()
        replies.append(reply_of(events))
    written, stats = bytes(step.token for step in steps_of(events)).decode(), events[-1].outcome.stats
    assert [len(reply.tool_calls) for reply in replies] == [1, 0]
    assert not [syntax for syntax in named_format(format).calls if syntax.opener in written]
    assert (actor.prompts[0], stats.cached_tokens) == (actor.prompts[1], stats.prompt_tokens - 1)


def endless(beginning, digit, format="hermes", **options):
    def wish(output):
        return beginning.encode()[len(output) :] or digit.encode()

    runtime = runtime_on(ScriptedBackend(wishing(wish)), chat_template=template_for(format), chat_format=format)
    events = runtime.submit(ChatRequest(HELLO, 800, parsed=True, **options)).result()
    assert events[-1].outcome.reason == "stop"
    return reply_of(events)


def object_of(shape):
    return {"type": "object", "properties": {"n": shape}, "required": ["n"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("shape", "beginning", "digit", "value"),
    [
        ({"type": "number"}, "39984.", "0", 39984),
        ({"type": "number"}, "1e", "0", 1),
        ({"type": "number"}, "0.", "0", 0),
        ({"const": 10**15}, "1", "0", 10**15),
        ({"type": "string", "maxLength": 40}, '"', "0", "0" * 40),
        ({"type": "string", "pattern": "^[0-9a-f]{40}$"}, '"', "0", "0" * 40),
    ],
)
def test_endless_zeros_are_ended_where_that_keeps_the_value(shape, beginning, digit, value):
    assert json.loads(endless('{"n":' + beginning, digit, schema=object_of(shape)).content) == {"n": value}


@pytest.mark.parametrize(("beginning", "digit"), [("-", "7"), ("1", "0"), ("0.", "3"), ("1e", "9")])
def test_endless_digits_that_change_the_value_are_an_error(beginning, digit):
    with pytest.raises(EchodraftError, match="The model wrote a number"):
        endless('{"n":' + beginning, digit, schema=object_of({"type": "number"}))


LONG = 1234567890123456789012345


def under_schema(shape, value, **options):
    """Return the answer of a model that wants to write this value."""
    wanted = f'{{"n":{value}}}'
    return Rig(says(b"a", [*wanted.encode(), END])).run(b"a", schema=object_of(shape), **options).text


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("shape", "number"),
    [
        ({"type": "integer"}, LONG),
        ({"type": "integer"}, -(10**40)),
        ({}, "1" * 200),
        ({"type": "number"}, "3.14159265358979323846264338327950288"),
        ({"type": "number"}, "0." + "0" * 33 + "662607"),
        ({"type": "number"}, "1e0005"),
        ({"type": "integer", "minimum": 0, "maximum": 10**30}, LONG),
        ({"type": "integer", "minimum": LONG}, LONG + 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1),
        ({"type": "number", "maximum": 1.7e308}, 12.5),
        ({"const": LONG}, LONG),
        ({"enum": ["none", 2**53 + 1]}, 2**53 + 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_long_number_is_written_whole(shape, number, strict):
    assert under_schema(shape, number, strict=strict) == f'{{"n":{number}}}'


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("shape", "number", "cause"),
    [
        ({"type": "number"}, "1e1000", "infinity"),
        ({"type": "integer", "maximum": LONG}, LONG + 1, "'maximum'"),
        ({"const": LONG}, LONG + 1, "'const'"),
    ],
)
def test_a_long_number_that_is_wrong_is_an_error(shape, number, cause, strict):
    with pytest.raises(EchodraftError, match=cause):
        under_schema(shape, number, strict=strict)


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        ("^(?!none$)[a-z]{1,10}$", "lima", "none"),
        (ZOD_EMAIL, "a.b@example.org", "a..b@example.org"),
        (PYDANTIC_DECIMAL, "12.50", "."),
        (r"^(?=.*[(\d])(?=(?:.*[A-Z])).{4,}$", "Bean7", "bean7"),
        ("^[a-z]+(?<!s)$", "bean", "beans"),
        (r"^(\w)\1$", "aa", "ab"),
        (r"\bbean\b", "a bean", "beans"),
        ("^(a$|b)c?$", "bc", "ac"),
    ],
)
def test_a_pattern_that_no_grammar_enforces_is_checked_afterwards_unless_strict(pattern, right, wrong):
    shape = {"type": "string", "pattern": pattern}
    assert json.loads(under_schema(shape, json.dumps(right))) == {"n": right}
    with pytest.raises(EchodraftError, match=r"keyword 'pattern' .* at \$\.n"):
        under_schema(shape, json.dumps(wrong))
    with pytest.raises(EchodraftError, match=r"at properties\.n\.pattern: .*(look|backref)"):
        under_schema(shape, json.dumps(right), strict=True)


def test_the_rest_of_a_pattern_with_a_lookahead_is_still_enforced():
    answer = under_schema({"type": "string", "pattern": "^(?!none$)[a-z]{1,10}$"}, '"Black Bean"')
    assert re.fullmatch("[a-z]{1,10}", json.loads(answer)["n"])


def test_a_lookahead_for_keys_is_checked_afterwards():
    shape = {"type": "object", "patternProperties": {"^(?!x-)": {"type": "integer"}}, "additionalProperties": False}
    assert json.loads(under_schema(shape, '{"a":1}')) == {"n": {"a": 1}}
    with pytest.raises(EchodraftError, match="'additionalProperties'"):
        under_schema(shape, '{"x-a":1}')


def test_patterns_for_keys_that_overlap_are_checked_afterwards_unless_strict():
    shape = {"type": "object", "patternProperties": {"^a": {"type": "integer"}, "b$": {"minimum": 1}}}
    assert json.loads(under_schema(shape, '{"ab":1}')) == {"n": {"ab": 1}}
    with pytest.raises(EchodraftError, match="'minimum'"):
        under_schema(shape, '{"ab":0}')
    with pytest.raises(EchodraftError, match="not disjoint"):
        under_schema(shape, '{"ab":1}', strict=True)


def test_a_pattern_that_is_no_regular_expression_is_refused_by_its_place():
    with pytest.raises(EchodraftError, match=r"no valid regular expression at properties\.n\.items\.pattern"):
        under_schema({"type": "array", "items": {"type": "string", "pattern": "(a"}}, "[]")


@pytest.mark.parametrize("format", ["hermes", "qwen-xml", "gemma4", "lfm2"])
def test_a_number_in_a_required_call_has_bounded_digits(format):
    function = {
        "name": "save",
        "parameters": SAVE | {"properties": SAVE["properties"] | {"copies": {"type": "number"}}},
    }
    beginning = call_in(format, "a", 1.5).partition("5")[0]
    tools = Tools([{"type": "function", "function": function}], "required", parallel=False)
    (call,) = endless(beginning, "0", format, tools=tools).tool_calls
    assert re.search(r"1\.0{24}\D", call.arguments)


@pytest.mark.parametrize(
    ("keyword", "schema", "right", "wrong"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}, "[1,2]", "[1,1]"),
        ("contains", {"type": "array", "contains": {"const": 1}}, "[2,1]", "[2]"),
        ("not", {"type": "integer", "not": {"const": 3}}, "4", "3"),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]}, "1", "3"),
        ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, '{"b":1}', '{"a":1}'),
        ("maxLength", {"type": "object", "propertyNames": {"maxLength": 1}}, '{"a":1}', '{"ab":1}'),
        ("minimum", {"type": "integer", "if": {"multipleOf": 2}, "then": {"minimum": 5}}, "3", "4"),
    ],
)
def test_an_answer_that_breaks_a_keyword_no_grammar_enforces_is_an_error_that_names_it(keyword, schema, right, wrong):
    def answer(text):
        return Rig(says(b"a", [*f'{{"n":{text}}}'.encode(), END])).run(b"a", schema=object_of(schema)).text

    assert answer(right) == f'{{"n":{right}}}'
    with pytest.raises(EchodraftError, match=rf"keyword '{keyword}' .* at \$\.n"):
        answer(wrong)
