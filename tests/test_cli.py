import json
import os
import signal
import subprocess
from subprocess import PIPE

import pytest
from helpers import CODE, COMMAND, COPY_PROMPT, heed_interrupts, refusal, report, run
from tiny_models import write_gguf
from typer.testing import CliRunner

import echodraft
from echodraft.cli.main import app


def test_version():
    assert run("--version").stdout == f"echodraft {echodraft.__version__}\n"


def test_generate_streams_the_text_and_keeps_a_dynamic_cache(model, tmp_path):
    common = ("generate", "-m", model, "-c", 512, "-n", 24, "--raw", "-lcd", tmp_path / "d.edc")
    first = run(*common, stdin=b"The three primary colours are")
    assert "tokens/s, first token in" in first.stderr
    again = report(*common, "-p", "The three primary colours are")
    assert again["text"][:20] == first.stdout[:20]
    assert again["stats"]["accepted"] > 8


@pytest.mark.parametrize(("flags", "drafts"), [(["--no-draft"], False), (["--rule", "classic"], True)])
def test_generate_rules(model, flags, drafts):
    result = report("generate", "-m", model, "-c", 512, "-n", 20, "--raw", "-p", COPY_PROMPT, *flags)
    assert len(result["tokens"]) == 20 and CODE[22:].startswith(result["text"])
    assert bool(result["stats"]["accepted"]) == drafts


def test_every_source_of_a_prompt_is_used_and_a_slow_pipe_is_waited_for(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name * 100)
    common = (
        "generate",
        "-hf",
        write_gguf(tmp_path / "tiny.gguf", "attention"),
        "-c",
        0,
        "-n",
        1,
        "--raw",
        "--no-general-corpus",
        "--prompt=-fa",
    )
    whole = report(*common, "-f", "a", "-f", "b", stdin=b"c" * 1000, cwd=tmp_path)
    with subprocess.Popen([*COMMAND, *map(str, common), "--json"], stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        assert b"Waiting for the end of standard input" in process.stderr.readline()
        late = json.loads(process.communicate(b"c" * 1000, timeout=120)[0])
    alone = report(*common)["stats"]["prompt_tokens"]
    assert whole["stats"]["prompt_tokens"] - alone == 1200 + len("\n\n") * 3
    assert late["stats"]["prompt_tokens"] - alone == 1000 + len("\n\n")


def test_generate_keeps_a_long_prompt_for_the_next_run(model, tmp_path):
    command = ("generate", "-m", model, "-n", 4, "--raw", "-p", CODE * 24, "--cache-dir", tmp_path, "--json")
    first, second = run(*command), run(*command)
    assert "tokens of prompt" in first.stderr
    first, second = json.loads(first.stdout), json.loads(second.stdout)
    assert second["stats"]["cached_tokens"] == first["stats"]["prompt_tokens"] - 1
    assert second["tokens"] == first["tokens"]


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    """Runs `generate` on a tiny model, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    common = ["generate", "-m", str(write_gguf(tmp_path / "tiny.gguf", "attention")), "-t", "1", "--no-general-corpus"]
    return lambda *arguments: CliRunner().invoke(app, [*common, *map(str, arguments)])


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 3), (["--json"], 3), (["-n", -1], 3), (["-n", 100], 3), (["-n", 2], 0), (["-n", 10], 0)],
)
def test_an_answer_that_the_context_cut_has_its_own_status(in_process, flags, status):
    done = in_process("-p", "Hi", "-c", 16, *flags)  # the prompt is 6 tokens
    assert done.exit_code == status
    assert ("Raise -c" in done.output) == bool(status)


@pytest.mark.parametrize("text", ["", " \n", "\ufeff"])
@pytest.mark.parametrize("flag", ["-f", "--chat-template-file"])
def test_an_empty_file_is_named(in_process, tmp_path, flag, text):
    (tmp_path / "d.txt").write_text(text, "utf-8")
    assert "d.txt is empty" in str(in_process("-p", "Tidy this.", flag, "d.txt").exception)


def test_an_emptied_file_on_standard_input_is_an_error(tmp_path):
    (path := tmp_path / "d.txt").touch()
    with path.open() as file:
        done = subprocess.run([*COMMAND, "generate", "-m", "none.gguf", "-p", "Tidy."], stdin=file, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"error: Standard input is empty.\n")


def test_a_template_is_taken_from_a_tokenizers_config(in_process, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": "[{{ messages[0].content }}]", "more": 1}))
    chat, raw = (
        json.loads(in_process("-n", 1, "--json", *flags).stdout)["stats"]["prompt_tokens"]
        for flags in (["-p", "Hi", "--chat-template-file", "config.json"], ["-p", "[Hi]"])
    )
    assert chat == raw


def test_text_comes_and_goes_as_utf_8_under_an_ascii_locale(model):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = run("generate", "-m", model, "-c", 64, "-n", 6, "--raw", "-p", "Zoë, " * 5 + "Zoë,", env=ascii_only)
    assert done.stdout.startswith(" Zoë,")


def test_demo(model):
    shown = report("demo", "-m", model, "-c", 1024, "-n", 40)
    assert shown["same_text"] and shown["exact"]
    assert shown["stock"]["drafted"] == shown["plain"]["drafted"] == 0 < shown["drafted"]["accepted"]
    assert shown["stock"]["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["-m", "missing.gguf"], b"Hi", "does not exist"),
        (["-m", "text.txt"], b"Hi", "not a GGUF"),
        (["-m", "cut.gguf"], b"Hi", "cut off"),
        (["-m", "header.gguf"], b"Hi", "what llama-cpp-python 0.3.38 runs"),
        ([], b" \n", "empty"),
        ([], b"caf\xe9", "not valid UTF-8"),
        (["-f", "missing.txt"], b"", "Cannot read missing.txt"),
        (["-c", "16"], b"word " * 50, "context"),
        (["-c", "1"], b"Hi", "context length"),
        (["-cms", "64"], b"Hi", "llama.cpp's option -cms"),
        (["--temp", "nan"], b"Hi", "temperature"),
        (["--rule", "magic"], b"Hi", "rule"),
        (["-lcs", "text.txt"], b"Hi", "not a cache"),
    ],
)
def test_bad_input_gets_one_message(model, tmp_path, arguments, stdin, cause):
    (tmp_path / "text.txt").write_text(CODE)
    with model.open("rb") as file:
        head = file.read(3_000_000)
    (tmp_path / "cut.gguf").write_bytes(head)
    (tmp_path / "header.gguf").write_bytes(head[:1000])
    assert cause in refusal("generate", "-m", model, *arguments, stdin=stdin, cwd=tmp_path)


def test_ctrl_c_exits_cleanly(model):
    command = [*COMMAND, "generate", "-m", model, "--raw", "-p", "1, 2, 3,", "--no-draft"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed_interrupts
    ) as process:
        process.stdout.read(3)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_replay_of_traces(model, tmp_path):
    row = json.dumps({"messages": [{"role": "user", "content": CODE}], "output": CODE})
    (tmp_path / "t.jsonl").write_text(row)
    steep, flat = (
        report("replay", "-m", model, "-f", tmp_path / "t.jsonl", "--cost", cost) for cost in ("steep", "flat")
    )
    assert flat["speedup"] > steep["speedup"] > 1.3
    assert steep["speedup"] == pytest.approx((steep["n_predict"] - 1) / (steep["passes"] + 0.4 * steep["n_drafted"]))


@pytest.mark.parametrize(("text", "cause"), [("", "empty"), ("short", "smaller -c"), ('{"prompt": "a"}', "output")])
def test_replay_of_too_little(model, tmp_path, text, cause):
    (tmp_path / "text").write_text(text)
    assert cause in refusal("replay", "-m", model, "-f", tmp_path / "text")
