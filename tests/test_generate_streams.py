"""What `generate` and `chat` put on standard output, and what on standard error."""

import json
from pathlib import Path

import pytest
from scripted import ScriptedBackend, runtime_on

THINKING = (
    "{# <think></think> #}{% for m in messages %}{{ m.content }} {% endfor %}{{ '\x01' if add_generation_prompt }}"
)


@pytest.fixture
def thinker(actor, monkeypatch):
    backend = ScriptedBackend(actor)
    monkeypatch.setattr(
        "echodraft.engine.loading.load_runtime", lambda config, saves: runtime_on(backend, chat_template=THINKING)
    )
    actor.answers = ["<think>\nIt is on the Seine.\n</think>\n\nParis."]
    return actor


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_reasoning_goes_to_standard_error(command, thinker, name):
    done = command(name, input="The capital of France?\n")
    assert (done.exit_code, done.stdout) == (0, "Paris.\n")
    assert "It is on the Seine." in done.stderr


def test_chat_reads_a_pipe_as_utf_8(command, thinker):
    assert command("chat", input="Zoë?\r\n".encode("utf-8-sig")).exit_code == 0
    assert thinker.prompts == ["Zoë? \x01"]
    assert "not valid UTF-8" in command("chat", input="Zoë?\n".encode("cp1252")).said


def test_json_has_the_reasoning_apart(command, thinker):
    result = json.loads(command("generate", "The capital of France?", "--json").stdout)
    assert (result["reasoning"], result["text"]) == ("It is on the Seine.", "Paris.")


@pytest.mark.parametrize(("limit", "status", "printed"), [(2, 1, ""), (9, 0, "1234\n")])
def test_an_answer_under_a_schema_is_printed_only_if_it_is_whole(command, actor, limit, status, printed):
    Path("number.json").write_text('{"type": "integer"}')
    actor.answers = ["1234"]
    done = command("generate", "How many?", "--json-schema", "number.json", "-n", limit)
    assert (done.exit_code, done.stdout) == (status, printed)
