"""Going on with `echodraft batch` and `cache generate`: nothing is lost, and no two runs are mixed."""

import json
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from batch_files import TABLE, cells, rows, tiny_flags
from helpers import COMMAND, ROOT, wait_until
from tiny_models import write_gguf

from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.tools.batch import output_file as output
from echodraft.tools.batch import progress_file
from echodraft.tools.batch.output_file import OutputFile
from echodraft.tools.batch.run_hash import answers_identity

FIXTURES = ROOT / "tests/fixtures"
NUMBERS = "text\n" + "".join(f'"row\n{number}"\n' for number in range(6))


@pytest.fixture
def tiny(tmp_path):
    return tiny_flags(tmp_path)


@pytest.fixture
def after_three_rows(monkeypatch):
    """Takes a function, and calls it once, when a run has written its third row."""

    def arrange(action):
        add, actions = OutputFile.add, [action]

        def adding(self, row):
            add(self, row)
            if self.progress.rows == 3 and actions:
                actions.pop()()

        monkeypatch.setattr(OutputFile, "add", adding)

    return arrange


def die():
    raise SystemExit(9)


def append(data):
    with Path("out.csv").open("ab") as file:
        file.write(data)


def stored():
    return Path("out.csv").read_bytes(), Path("out.csv.progress").read_bytes()


@pytest.mark.parametrize("sampling", [(), ("--temp", 1)], ids=["greedy", "other answers each time"])
def test_a_run_that_stops_in_any_write_ends_whole(command, tiny, monkeypatch, sampling):
    Path("in.csv").write_text(NUMBERS)
    assert command("batch", *tiny, "-i", "in.csv", "-o", "whole.csv", "-p", "{text}").exit_code == 0
    choose, write_all, stops = random.Random(1), progress_file.write_all, 0

    def dying(file, data):
        if choose.random() < 0.35:
            least = 512 if file.name.endswith(".progress") else 0  # a sector is written whole
            write_all(file, data[: choose.choice([least, len(data), choose.randint(least, len(data))])])
            die()
        write_all(file, data)

    monkeypatch.setattr(output, "write_all", dying)
    monkeypatch.setattr(progress_file, "write_all", dying)
    while (done := command(*TABLE, "{text}", *tiny, *sampling)).exit_code == 9:
        stops += 1
    assert done.exit_code == 0 and stops > 5
    assert [row[0] for row in cells()] == [row[0] for row in cells("whole.csv")]
    assert sampling or Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_killed_run_goes_on_and_a_second_one_is_refused_meanwhile(command, tiny):
    Path("in.csv").write_text("text\n" + "".join(f"{number}\n" for number in range(150)))
    with subprocess.Popen([*COMMAND, *map(str, [*TABLE, "{text}", *tiny])], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: Path("out.csv").exists() and Path("out.csv").stat().st_size > 200)
        process.send_signal(signal.SIGSTOP)
        assert "Another run" in command(*TABLE, "{text}", *tiny).said
        process.kill()
    done = command(*TABLE, "{text}", *tiny)
    assert done.exit_code == 0 and "answered before" in done.said
    assert [row[0] for row in cells()[1:]] == list(map(str, range(150)))


@pytest.mark.parametrize("change", ["input", "prompt", "setting", "output", "another's file"])
def test_other_work_is_never_mixed_in_or_overwritten(command, tiny, change):
    Path("in.csv").write_text("text\na\n")
    assert command(*TABLE, "{text}", *tiny).exit_code == command(*TABLE, "{text}", *tiny).exit_code == 0
    if change == "input":
        Path("in.csv").write_text("text\nb\n")
    elif change == "output":
        Path("out.csv").write_bytes(Path("out.csv").read_bytes() + b"my note")
    elif change == "another's file":
        Path("out.csv.progress").unlink()
    before = Path("out.csv").read_bytes()
    done = command(*TABLE, "{text}" + "!" * (change == "prompt"), *tiny, *["--top-k", 3] * (change == "setting"))
    assert "is left alone" in done.said and Path("out.csv").read_bytes() == before


def replace_as_sed_does():
    shutil.copy("out.csv", "new.csv")
    Path("new.csv").replace("out.csv")


def change_in_place():
    with Path("out.csv").open("r+b") as file:
        file.write(b"T")


@pytest.mark.parametrize(
    "meddle", [replace_as_sed_does, change_in_place, lambda: append(b"mine\n"), lambda: Path("out.csv").unlink()]
)
def test_an_output_that_is_changed_during_the_run_is_an_error(command, tiny, after_three_rows, meddle):
    Path("in.csv").write_text(NUMBERS)
    after_three_rows(meddle)
    done = command(*TABLE, "{text}", *tiny)
    assert done.exit_code == 1 and "by another program" in done.said and "Wrote" not in done.said
    if meddle is replace_as_sed_does:
        assert command(*TABLE, "{text}", *tiny).exit_code == 0 and len(cells()) == 7


@pytest.mark.parametrize("added", [b'"row\n3",my own answer,stop,\r\n', b"one\r\ntwo\r\n", b"with no line end"])
def test_rows_added_to_an_unfinished_output_are_left_alone(command, tiny, after_three_rows, added):
    Path("in.csv").write_text(NUMBERS)
    after_three_rows(die)
    command(*TABLE, "{text}", *tiny)
    append(added)
    before = stored()
    done = command(*TABLE, "{text}", *tiny)
    assert done.exit_code == 1 and "after its 3 answered rows" in done.said and stored() == before
    Path("out.csv").write_bytes(before[0].removesuffix(added))
    assert command(*TABLE, "{text}", *tiny).exit_code == 0 and len(cells()) == 7


@pytest.mark.parametrize(
    ("flags", "goes_on"),
    [
        (("-c", 256, "-np", 2, "--no-draft", "--cache-ram", 0), True),
        (("-c", 512), False),
        (("-c", 128), False),
        ((), False),
        (("-c", 256, "--exact"), False),
        (("-c", 256, "--encoding", "cp1251"), False),
        (("-c", 256, "--rope-freq-base", 50), False),
    ],
)
def test_only_settings_that_change_no_answer_may_differ(command, tiny, after_three_rows, monkeypatch, flags, goes_on):
    monkeypatch.setenv("GGML_CPU_TILED_MM", "0")  # or --exact would set it for all later tests
    Path("in.csv").write_text(NUMBERS)
    after_three_rows(die)
    command(*TABLE, "{text}", *tiny, "-c", 256)
    before = stored()
    done = command(*TABLE, "{text}", *tiny, *flags)
    if goes_on:
        assert done.exit_code == 0 and len(cells()) == 7
    else:
        assert done.exit_code == 1 and "is left alone" in done.said and stored() == before


@pytest.mark.parametrize("first_row", ["short", "too long " * 300])
def test_a_context_that_follows_the_memory_may_change_until_it_matters(command, tiny, after_three_rows, first_row):
    Path("in.csv").write_text(f"text\n{first_row}\nb\nc\nd\n")
    after_three_rows(die)
    command(*TABLE, "{text}", *tiny)
    note = Path("out.csv.progress")
    note.write_text(json.dumps(json.loads(note.read_text()) | {"n_ctx": 999}))  # as if less memory had been free
    done = command(*TABLE, "{text}", *tiny)
    assert ("Give -c 999 to go on" in done.said) == (first_row != "short")
    assert len(cells()) == (5 if first_row == "short" else 4)


def test_a_checkpoint_is_known_by_its_content(tmp_path, own_cache_folder):
    config, identities = EngineConfig(model=tmp_path, backend="transformers"), []
    for weights in (b"one", b"two", b"one"):
        (tmp_path / "model.safetensors").write_bytes(weights)
        identities.append(answers_identity(config, RequestParams()))
    assert identities[0] == identities[2] != identities[1]


RELEASED = {
    "csv": ("-p", "Say: {text}", "--temp", 0, "--top-k", 5, "--stop", "zzz"),
    "jsonl": (),
}


@pytest.mark.parametrize("suffix", RELEASED)
@pytest.mark.parametrize("added", [b"", b"my own row\r\n"])
def test_a_run_of_release_0_1_goes_on(command, tiny, suffix, added):
    """Each was stopped with three rows noted, and a fourth written."""
    shutil.copytree(FIXTURES / "batch-1", ".", dirs_exist_ok=True)
    path, arguments = Path(f"out.{suffix}"), ("batch", "-i", f"in.{suffix}", "-o", f"out.{suffix}", *RELEASED[suffix])
    before = path.read_bytes() + added
    path.write_bytes(before)
    assert "another model or settings" in command(*arguments, *tiny, "--top-p", 0.5).said
    done = command(*arguments, *tiny)
    if added:
        assert done.exit_code == 1 and "is left alone" in done.said and path.read_bytes() == before
        return
    assert done.exit_code == 0 and "3 of 6 rows were answered before" in done.said
    assert path.read_bytes().splitlines()[:3] == before.splitlines()[:3]
    ids = [row[0] for row in cells()[1:]] if suffix == "csv" else [row["custom_id"] for row in rows(path)]
    assert ids == list("012345")
    assert "6 of 6 rows were answered before" in command(*arguments, *tiny).said


def test_release_0_1s_errors_of_a_short_context_are_not_kept_under_a_longer_one(command, tiny):
    shutil.copytree(FIXTURES / "batch-1", ".", dirs_exist_ok=True)
    arguments = ("batch", "-i", "long.csv", "-o", "too-long.csv", "-p", "{text}", *tiny)
    assert "Give -c 1024 to go on" in command(*arguments, "-c", 2048).said
    assert "1 of the rows failed" in command(*arguments, "-c", 1024).said and len(cells("too-long.csv")) == 7


@pytest.mark.parametrize("released", [False, True], ids=["this release", "release 0.1"])
@pytest.mark.parametrize("change", ["nothing", "model", "setting"])
def test_cache_generate_keeps_other_answers_apart(command, tiny, released, change):
    arguments, answers = ("cache", "generate", "-o", "own.edc", *tiny), Path("own.edc.answers.jsonl")
    if released:
        shutil.copy(FIXTURES / "answers-1.jsonl", answers)
    else:
        assert command(*arguments, "--limit", 3).exit_code == 0
    before = answers.read_bytes()
    if change == "model":
        write_gguf(tiny[1], "sliding")
    done = command(*arguments, "--limit", 4, *(["-n", 20] if change == "setting" else []))
    if change == "nothing":
        assert done.exit_code == 0 and answers.read_bytes().startswith(before) and len(rows(answers)) == 5
    else:
        assert done.exit_code == 1 and "another model named tiny.gguf" in done.said and answers.read_bytes() == before


def test_cache_generate_goes_on_after_a_stop_and_keeps_a_second_run_out(command, tiny, after_three_rows):
    arguments, answers = ("cache", "generate", "--limit", 5, *tiny, "-o"), Path("own.edc.answers.jsonl")
    second_runs = []

    def stop():
        second_runs.append(command(*arguments, "own.edc"))
        raise KeyboardInterrupt

    after_three_rows(stop)
    assert command(*arguments, "own.edc").exit_code != 0 and len(rows(answers)) == 3
    assert "Another run is writing" in second_runs[0].said
    assert "Answering 2 of 5" in command(*arguments, "own.edc").said
    assert command(*arguments, "whole.edc").exit_code == 0
    assert answers.read_bytes() == Path("whole.edc.answers.jsonl").read_bytes()
    assert not list(Path().glob("*.progress"))
