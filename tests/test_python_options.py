"""Chat options, many prompts and asyncio, from Python."""

import asyncio
import doctest
import inspect
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import Annotated, Literal

import pytest
from families import TOOL, Actor, acting, call_in, thought_in
from helpers import ROOT, SMALL_MODEL, wait_until
from pydantic import BaseModel, Field, field_validator
from scripted import ScriptedBackend, repeats, runtime_on

import echodraft
from echodraft import EchodraftError, Engine
from echodraft.backends.base import PassFailed
from echodraft.config.engine import MODEL

PROMPTS = [[40 + number] * (3 + number) for number in range(9)]


class Invoice(BaseModel):
    currency: Literal["EUR", "USD"] = Field(description="Of the total")
    total: int


class Pairs(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def check_count(cls, count):
        if count % 2:
            raise ValueError("it must be even")
        if not count:
            raise ZeroDivisionError("pydantic lets this kind through")
        return count


@pytest.fixture
def acted(own_cache_folder):
    with Engine(acting("hermes", actor := Actor())) as engine:
        yield engine, actor


@pytest.fixture
def shared(own_cache_folder):
    with Engine(runtime_on(backend := ScriptedBackend(repeats, slots=3, n_ctx=100_000))) as engine:
        yield engine, backend


def test_a_string_is_a_question_only_with_chat(engine, logged):
    question = "What is the capital of France?"
    assert not engine.generate(question).text and "chat=True" in logged()
    result = engine.generate(question, 30, chat=True, logprobs=3)
    assert "Paris" in result.text
    assert result.stats.prompt_tokens == engine.count_tokens(question, chat=True) < engine.n_ctx == 1024
    assert [(each.token, len(each.top_logprobs)) for each in result.logprobs] == [(t, 3) for t in result.tokens]
    assert engine.count_tokens("word " * 3000) > 3000


def test_a_result_and_a_stream_have_reasoning_and_calls(acted):
    engine, actor = acted
    actor.answers = [thought_in("hermes", "Hm.") + call_in("hermes", "a note")] * 2
    result = engine.generate("Save it.", tools=[TOOL])
    chunks = list(engine.stream("Save it.", tools=[TOOL["function"]], draft=False, cache_prompt=False))
    assert (result.reasoning, result.text, result.tool_calls[0].name) == ("Hm.", "", "save")
    assert [call for chunk in chunks for call in chunk.tool_calls] == result.tool_calls
    assert "".join(chunk.reasoning for chunk in chunks) == "Hm."


def test_a_schema_is_shown_at_the_start_and_parsed(acted):
    engine, actor = acted
    actor.answers = ['{"currency": "EUR", "total": 12}'] * 3
    assert engine.generate("A bill.", schema=Invoice, system="Extract.").parsed == Invoice(currency="EUR", total=12)
    places = [actor.prompts[0].index(text) for text in ("Extract.", "Of the total", "A bill.")]
    assert places == sorted(places)
    assert engine.generate("Another.", schema=Invoice.model_json_schema()).parsed == json.loads(actor.answers[0])


def test_a_typed_function_is_a_tool_and_the_results_message_goes_back(acted):
    def save(body: Annotated[str, Field(description="What to keep")], copies: int = 1) -> str:
        """Keep a note."""
        return f"Kept {body} {copies} times."

    engine, actor = acted
    actor.answers = [thought_in("hermes", "Hm.") + call_in("hermes", "a note"), "Done."]
    messages = [{"role": "user", "content": "Save it."}]
    result = engine.generate(messages, tools=[save])
    (call,) = result.tool_calls
    output = save(**json.loads(call.arguments))
    messages += [result.message, {"role": "tool", "tool_call_id": call.id, "content": output}]
    assert result.message["tool_calls"][0]["id"] == call.id
    assert engine.generate(messages, tools=[save]).message == {"role": "assistant", "content": "Done."}
    assert all(text in actor.prompts[0] for text in ("Keep a note.", "What to keep", '"integer"'))
    assert "Kept a note 2 times." in actor.prompts[1]


def test_a_function_that_a_model_cannot_call_is_refused(acted):
    def variadic(*texts: str): ...

    def opaque(lock: threading.Thread): ...

    for tool, cause in ((lambda text: text, "needs a name"), (variadic, "by name"), (opaque, "no JSON schema")):
        with pytest.raises(EchodraftError, match=cause):
            acted[0].generate("Go.", tools=[tool])


@pytest.mark.parametrize(
    ("kind", "answer", "expected"),
    [
        (list[Invoice], '[{"currency": "EUR", "total": 12}]', [Invoice(currency="EUR", total=12)]),
        (Literal["good", "bad"], '"bad"', "bad"),
        (date, '"2024-02-29"', date(2024, 2, 29)),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (int, "12", 12),
    ],
)
def test_a_schema_is_any_type_that_pydantic_takes(acted, kind, answer, expected):
    engine, actor = acted
    actor.answers = [answer]
    assert engine.generate("Go.", schema=kind).parsed == expected


@pytest.mark.parametrize("schema", ["int", [int], True, threading.Thread, Invoice(currency="EUR", total=1)])
def test_what_is_neither_a_schema_nor_a_type_is_refused(acted, schema):
    with pytest.raises(EchodraftError, match="a type that pydantic takes"):
        acted[0].generate("Go.", schema=schema)


async def read_all(chunks):
    return [chunk async for chunk in chunks]


WAYS = {
    "generate": lambda engine, **options: engine.generate("Go.", **options),
    "agenerate": lambda engine, **options: asyncio.run(engine.agenerate("Go.", **options)),
    "stream": lambda engine, **options: list(engine.stream("Go.", **options)),
    "astream": lambda engine, **options: asyncio.run(read_all(engine.astream("Go.", **options))),
}
NO_WHOLE_VALUE = [
    ("123456", {"schema": {"type": "integer"}, "max_tokens": 3}, "cut off at 3 tokens"),
    ("123456", {"schema": {"type": "integer"}, "stop": "4"}, "stop string '4'"),
    ('"a, b"', {"schema": {"type": "string"}, "stop": ","}, "stop string ','"),
    ('{"currency": "EUR", "total": 12}', {"schema": Invoice, "max_tokens": 5}, "cut off at 5 tokens"),
    ('{"count": 3}', {"schema": Pairs}, "not a valid Pairs .count: .*must be even"),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("answer", "options", "cause"), NO_WHOLE_VALUE)
def test_an_answer_that_is_no_whole_and_valid_value_raises(acted, way, answer, options, cause):
    engine, actor = acted
    actor.answers = [answer]
    with pytest.raises(EchodraftError, match=cause):
        WAYS[way](engine, **options)


def test_answers_that_fail_their_schema_leave_the_others(acted):
    engine, actor = acted
    actor.answers = [json.dumps({"count": count}) for count in (2, 3, 0, 22222222222222, 4)]
    results = engine.generate_many(list("abcde"), schema=Pairs, max_tokens=20)
    assert [result.parsed for result in results] == [Pairs(count=2), None, None, None, Pairs(count=4)]
    assert results[0].error is None and results[4].error is None
    assert "must be even" in results[1].error and results[1].text == '{"count": 3}'
    assert "ZeroDivisionError" in results[2].error
    assert "cut off" in results[3].error and results[3].finish_reason == "length"


@pytest.mark.parametrize("failure", [PassFailed("Out of memory."), MemoryError("Out of memory.")])
def test_a_prompt_that_fails_in_a_pass_leaves_the_others(own_cache_folder, failure):
    def model(history):
        if history[: len(PROMPTS[4])] == PROMPTS[4]:
            raise failure
        return repeats(history)

    with Engine(runtime_on(ScriptedBackend(model))) as engine:
        results = engine.generate_many(PROMPTS, max_tokens=10)
    assert "Out of memory." in results.pop(4).error
    assert [(len(result.tokens), result.error) for result in results] == [(10, None)] * 8


def test_the_classes_that_the_manual_names_are_exported():
    manual = (ROOT / "docs/python.md").read_text("utf-8")
    named = set(re.findall(r"`([A-Z][a-z]\w+)`", manual)) - {"None", "ValueError"}
    assert {"ToolCall", "CallEnd"} <= named <= set(echodraft.__all__)
    assert [getattr(echodraft, name).__name__ for name in echodraft.__all__] == echodraft.__all__


def test_an_answer_is_not_cut_by_default(acted):
    engine, actor = acted
    actor.answers = ["x" * 600]
    assert engine.generate("Go on.", chat=True).text == "x" * 600


def test_many_prompts_share_passes_and_come_back_in_order(shared):
    engine, backend = shared
    results = engine.generate_many(iter(PROMPTS), max_tokens=30, temperature=1, seed=2)
    assert max(map(len, backend.passes)) == 3
    assert [each.tokens for each in results] == [engine.generate(prompt, 30, 1, 2).tokens for prompt in PROMPTS]
    backend.passes.clear()
    with pytest.raises(EchodraftError, match=r"prompts\[9\]: The prompt is empty"):
        engine.generate_many([*PROMPTS, ""])
    assert not backend.passes


def test_threads_and_tasks_share_passes(shared):
    engine, backend = shared
    backend.room = lambda rows: wait_until(lambda: backend.passes or engine._runtime.scheduler.load() == 3) or True
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(lambda prompt: engine.generate(prompt, 20, draft=False).tokens, PROMPTS[:3]))
    assert max(map(len, backend.passes)) == 3

    async def ask():
        results = await asyncio.gather(*(engine.agenerate(prompt, max_tokens=20) for prompt in PROMPTS[:2]))
        streamed = [token async for chunk in engine.astream(PROMPTS[2], max_tokens=20) for token in chunk.tokens]
        return [*(each.tokens for each in results), streamed]

    assert asyncio.run(ask()) == threaded


@pytest.mark.parametrize(("streams", "pauses"), [(False, False), (True, False), (True, True)])
def test_cancelling_a_task_frees_its_slot(shared, streams, pauses):
    (engine, backend), running, scheduler = shared, threading.Event(), shared[0]._runtime.scheduler
    backend.room = lambda rows: running.set() or True

    async def endless():
        return [chunk async for chunk in engine.astream([5])] if streams else await engine.agenerate([5])

    async def cancel():
        task = asyncio.create_task(endless())
        await asyncio.to_thread(running.wait)
        if pauses:  # blocking the event loop keeps the stream from being read
            wait_until(lambda: not scheduler._thread)
        task.cancel()
        await asyncio.wait([task])
        await engine.agenerate([5], max_tokens=1)
        assert not scheduler.running

    asyncio.run(cancel())
    assert len(backend.held[0]) < 50_000


def test_options_are_typed_and_listed(tmp_path):
    (script := tmp_path / "use.py").write_text(
        "import echodraft\n"
        "engine = echodraft.load('model.gguf', slots=4)\n"
        "text: str = engine.generate('Hi', chat=True, schema={}, dry_multiplier=0.8).text\n"
        "engine.generate('Hi', top_q=1)\n"
        "echodraft.load(slots='many')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-error-summary", script]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error: " in line] == ["4", "5"], lines
    assert {"prompt", "schema", "top_k"} <= inspect.signature(Engine.generate).parameters.keys()
    with pytest.raises(TypeError, match="top_q"):
        echodraft.load(top_q=1)


def test_each_public_function_has_an_example_that_runs(model):
    members = [member for name, member in vars(Engine).items() if name[0] != "_"]
    names = {"echodraft": echodraft, "asyncio": asyncio}
    for function in (echodraft.load, *members, echodraft.Drafter, echodraft.ReplyParser):
        examples = doctest.DocTestParser().get_examples(function.__doc__.replace(MODEL, SMALL_MODEL))
        assert examples, function
        exec("".join(example.source for example in examples), names)
