"""What a request leaves behind: its answer in the history, and its prompt in the prompt cache."""

from dataclasses import replace

import pytest
from scripted import END, Rig, says

from echodraft.chat.completion import outcome_of, text_of
from echodraft.chat.grammar.guidance import Guidance
from echodraft.chat.request import request_for
from echodraft.config.request import GenerateOptions
from echodraft.drafting.ngram_files.dynamic import read_dynamic
from echodraft.engine.runtime import Tenant

PROMPT = "Tell me something that nobody else may know."
SECRET = "The quick brown fox jumps over my lazy dog, 7 times a week."


def ask(rig, **options):
    return rig.runtime.submit(request_for(PROMPT, GenerateOptions.checked(**options))).result()


@pytest.mark.parametrize("rule", ["mixer", "classic"])
@pytest.mark.parametrize("cache_prompt", [True, False])
def test_an_answer_joins_the_history_only_if_its_prompt_may_be_cached(tmp_path, rule, cache_prompt):
    history = tmp_path / "history.edc"
    rig = Rig(says(PROMPT.encode(), [*SECRET.encode(), END]), dynamic=history, rule=rule)
    for _ in range(3):
        events = ask(rig, cache_prompt=cache_prompt)
        assert text_of(events) == SECRET
    rig.runtime.lookup.save()
    was_drafted = outcome_of(events).stats.accepted > len(SECRET) // 2
    assert was_drafted == cache_prompt
    assert len(read_dynamic(history, None).texts) == (3 if cache_prompt else 0)


def test_a_limit_of_no_tokens_only_reads_the_prompt_into_the_cache():
    rig = Rig(says(PROMPT.encode(), [*SECRET.encode(), END]))
    events = ask(rig, max_tokens=0)
    outcome = outcome_of(events)
    assert (text_of(events), outcome.reason, outcome.stats.output_tokens) == ("", "length", 0)
    events = ask(rig)
    assert (text_of(events), outcome_of(events).stats.cached_tokens) == (SECRET, len(PROMPT) - 1)


def test_a_compiled_grammar_serves_only_its_owner_and_starts_afresh_each_time(monkeypatch):
    compiled, compile = [], Guidance.compile
    monkeypatch.setattr(Guidance, "compile", lambda *arguments: compiled.append(1) or compile(*arguments))
    runtime = Rig(says(PROMPT.encode(), [*b'"yes"', END])).runtime

    def compiles(owner, **options):
        compiled.clear()
        request = replace(request_for(PROMPT, GenerateOptions.checked(**options)), schema={"enum": ["yes", "no"]})
        assert text_of(runtime.submit(request, Tenant(owner, runtime.lookup)).result()) == '"yes"'
        return bool(compiled)

    assert [compiles(owner) for owner in "aabab"] == [True, False, True, False, False]
    assert compiles("a", cache_prompt=False)
