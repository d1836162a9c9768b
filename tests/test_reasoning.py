"""Reasoning under a budget, which closes it as the template does, and under stop strings, which pass over it."""

import pytest
from families import FORMATS, Actor, acting, thought_in
from llama_sources import llama_sources
from scripted import END, SIZE, ScriptedBackend, noise, runtime_on
from sdk_types import CHAT, MESSAGES
from stage import staged

from echodraft import EchodraftError
from echodraft.chat.completion import steps_of
from echodraft.chat.formats import named_format
from echodraft.chat.reply import reply_of
from echodraft.chat.request import ChatRequest, request_for
from echodraft.chat.text_stream import StopRules
from echodraft.config.request import GenerateOptions

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def templates():
    files = llama_sources(r"models/templates/.*\.jinja")
    return {path.rpartition("/")[2].removesuffix(".jinja"): text.decode() for path, text in files.items()}


def written_by_model(template, wanted, **options):
    """Return all that a model writes which wants to write this, and which ends once it has been overruled."""
    runtime = runtime_on(ScriptedBackend(None, n_ctx=8192, max_rows=8192), chat_template=template)
    completion = runtime.prepare(request_for(HELLO, GenerateOptions.checked(reasoning=True, **options)))
    start = len(completion.generation.tokens)

    def logits(history):
        output, row = bytes(history[start:]), noise(history)
        is_on_course = wanted.encode().startswith(output) and len(output) < len(wanted)
        row[ord(wanted[len(output)]) if is_on_course else END] = SIZE
        return row

    runtime.decoder.backend.logits = logits
    return bytes(step.token for step in steps_of(runtime.submit(completion).result())).decode()


@pytest.mark.parametrize(
    ("name", "opening", "closing", "without_thought"),
    [
        ("HuggingFaceTB-SmolLM3-3B", "<think>\n", "\n</think>\n", "<think>\n\n</think>\n"),
        ("Qwen-Qwen3-0.6B", "<think>\n", "\n</think>\n\n", "<think>\n\n</think>\n\n"),
        ("Qwen3.5-4B", "", "\n</think>\n\n", "\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "", "\n</think>", "\n</think>"),
        ("deepseek-ai-DeepSeek-V3.1", "", "</think>", "</think>"),
        ("GLM-4.6", "<think>", "</think>\n", "<think></think>\n"),
        ("GLM-4.7-Flash", "", "</think>", "</think>"),
        ("Kimi-K2-Thinking", "<think>", "</think>", "<think></think>"),
        ("MiniMax-M2", "", "\n</think>\n\n", "\n</think>\n\n"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "", "\n</think>\n", "</think>\n"),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>", "</think>", "<think></think>"),
        ("google-gemma-4-31B-it", "<|channel>thought\n", "\n<channel|>", "<|channel>thought\n<channel|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]", "[/THINK]", "[THINK][/THINK]"),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant",
            "<|channel|>analysis<|message|><|end|><|start|>assistant",
        ),
    ],
)
def test_a_spent_budget_closes_the_thought_as_the_template_does(templates, name, opening, closing, without_thought):
    template, wanted = templates[name], opening + "~" * 50
    thought = opening + "~" * (9 if opening.endswith("\n") else 10)
    assert written_by_model(template, wanted, reasoning_budget=10) == thought + closing
    assert written_by_model(template, wanted, reasoning_budget=0) == without_thought
    with_message = written_by_model(template, wanted, reasoning_budget=10, reasoning_budget_message=" Enough.")
    assert with_message == f"{thought} Enough.{closing}"


@pytest.mark.parametrize(
    ("wanted", "budget", "message", "written"),
    [
        ("<think>\nab\ncd", 4, "", "<think>\nab\n</think>\n"),
        ("<think>\na < b", 4, "", "<think>\na <\n</think>\n"),
        ("<think>\na\n</think>Yes", 6, "Enough.", "<think>\na\n</think>\n"),
        ("<think>\nab", 0, "Enough.\n", "<think>\nEnough.\n</think>\n"),
    ],
)
def test_closing_goes_on_from_what_the_model_has_written(templates, wanted, budget, message, written):
    options = {"reasoning_budget": budget, "reasoning_budget_message": message}
    assert written_by_model(templates["HuggingFaceTB-SmolLM3-3B"], wanted, **options) == written


def test_a_budgets_message_that_closes_the_thought_itself_is_refused(templates):
    with pytest.raises(EchodraftError, match="holds </think>"):
        written_by_model(templates["GLM-4.6"], "", reasoning_budget=1, reasoning_budget_message="So.</think>")


@pytest.mark.parametrize(
    ("grammar", "wanted", "budget", "written"),
    [
        ('root ::= "yes"', "Hm.\n</think>\n\nno", -1, "Hm.\n</think>\n\nyes"),
        ('root ::= "yes"', "Hm, well", 2, "Hm\n</think>\n\nyes"),
        ('root ::= "So.</think>yes"', "Hm.", -1, "So.</think>yes"),
    ],
)
def test_a_grammar_starts_after_reasoning_that_the_prompt_opens(templates, grammar, wanted, budget, written):
    assert written_by_model(templates["Qwen3.5-4B"], wanted, grammar=grammar, reasoning_budget=budget) == written


def stopped(format, output, *stops, in_reasoning=False, **options):
    runtime = acting(format, actor := Actor())
    actor.answers = [output]
    events = runtime.submit(ChatRequest(HELLO, stops=StopRules(stops, in_reasoning), parsed=True, **options)).result()
    reply, finish = reply_of(events), events[-1]
    assert finish.outcome.reason == "stop"
    return reply.reasoning, reply.content, finish.stop, bytes(step.token for step in steps_of(events)).decode()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stop", ["bean", "\n", "\n\n", "<", "]", "n"])
def test_a_stop_string_ends_the_answer_on_its_last_token_and_not_the_reasoning(format, stop):
    thought = "A bean?\n\nAny [one] < 2."
    before = thought_in(format, thought) + (named_format(format).answer_opener or "\n")
    reasoning, content, stopped_by, written = stopped(format, f"{before}Lima{stop} is good.", stop)
    assert (reasoning, content, stopped_by) == (thought, "Lima", stop)
    may_begin_a_marker = format == "gpt-oss" and stop == "<"
    assert written == f"{before}Lima{stop}" + (" " if may_begin_a_marker else "")


@pytest.mark.parametrize(
    ("output", "stop", "reasoning", "content"),
    [
        ("No thought, a bean.", "bean", "", "No thought, a"),
        ("\nA bean.", "\n", "", ""),
        ("<b>", "<", "", ""),
        ("<think>Hm.</think>Yes.", "</think>", "Hm.", ""),
        ("<think>Hm.</think><response>A response.</response>", "response", "Hm.", "A"),
    ],
)
def test_stop_strings_at_the_edges_of_reasoning(output, stop, reasoning, content):
    found = stopped("granite", output, stop)
    assert (found[0], found[1].rstrip(), found[2]) == (reasoning, content, stop)


def test_a_stop_string_ends_reasoning_that_is_shown_as_text():
    found = stopped("hermes", "<think>A bean.</think>Yes.", "bean", in_reasoning=True)
    assert found[:3] == ("A", "", "bean")


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes")


def test_each_protocol_stops_the_answer_alone(stage):
    output = "<think>\nOne kind of bean.\n</think>\nThe lima bean."
    message = stage.ask(CHAT, output, stop=["bean"]).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("One kind of bean.", "The lima ")
    reply = stage.ask(MESSAGES, output, stop_sequences=["bean"], thinking={"type": "adaptive"}).json()
    assert [block[block["type"]] for block in reply["content"]] == ["One kind of bean.", "The lima "]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "bean")
