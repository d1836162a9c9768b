"""`echodraft batch` with --limit, --overwrite and --retry-errors."""

import json
import stat
from pathlib import Path

import openpyxl
import pytest
from batch_files import TABLE, cells, rows

from echodraft.tools.batch.output_file import OutputFile
from echodraft.tools.batch.progress_file import ProgressFile

WITH_A_GAP = 'id,text\n1,"a ""b"",\n"\n2,\n3,c\n4,\n'
MENDED = WITH_A_GAP.replace("2,\n", "2,mended\n").replace("4,\n", "4,too\n")


def answers(name):
    if name.endswith(".xlsx"):
        return [row[2] for row in openpyxl.load_workbook(name).active.values][1:]
    return [row["answer"] for row in rows(name)] if name.endswith(".jsonl") else [row[2] for row in cells(name)[1:]]


@pytest.fixture
def half_answered(command, actor):
    def run(output="out.csv"):
        Path("in.csv").write_text(WITH_A_GAP)
        actor.answers = ['A,\r\n"', "C"]
        arguments = ("batch", "-i", "in.csv", "-o", output, "-p", "{text}")
        assert "--retry-errors" in command(*arguments).said
        Path("in.csv").write_text(MENDED)
        actor.answers, actor.prompts = ["B", "D"], []
        return arguments

    return run


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.xlsx"])
def test_only_the_rows_that_failed_are_answered_again(command, actor, half_answered, output):
    arguments = half_answered(output)
    first = answers(output)[0]
    Path(output).chmod(0o600)
    assert command(*arguments, "--retry-errors").exit_code == 0
    assert answers(output) == [first, "B", "C", "D"]
    assert len(actor.prompts) == 2
    assert stat.S_IMODE(Path(output).stat().st_mode) == 0o600
    assert not list(Path().glob(".*"))
    assert "4 of 4 rows were answered before" in command(*arguments).said


def test_requests_that_failed_are_answered_again(command, actor):
    def write(*urls):
        body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
        lines = [{"custom_id": str(number), "url": url, "body": body} for number, url in enumerate(urls)]
        Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))

    write("/v1/chat/completions", "/v1/wrong")
    actor.answers = ["A", "B"]
    assert command("batch", "-i", "in.jsonl", "-o", "out.jsonl").exit_code == 1
    first = rows("out.jsonl")[0]
    write("/v1/chat/completions", "/v1/chat/completions")
    assert command("batch", "-i", "in.jsonl", "-o", "out.jsonl", "--retry-errors").exit_code == 0
    assert rows("out.jsonl")[0] == first
    assert rows("out.jsonl")[1]["response"]["body"]["choices"][0]["message"]["content"] == "B"


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (MENDED.replace("3,c", "3,other"), "row 3 is not that row"),
        (MENDED.replace("2,mended\n", ""), "the input now 3"),
        (MENDED.replace("id,", "key,"), "other columns"),
    ],
)
def test_a_retry_is_refused_if_answered_rows_have_changed(command, half_answered, table, cause):
    arguments = half_answered()
    before = Path("out.csv").read_bytes()
    Path("in.csv").write_text(table)
    assert cause in command(*arguments, "--retry-errors").said
    assert Path("out.csv").read_bytes() == before


@pytest.mark.parametrize("when", ["after the second row", "before the move", "after the move"])
def test_a_retry_that_is_killed_loses_nothing_and_goes_on(command, actor, half_answered, monkeypatch, when):
    arguments = half_answered()
    add, write, first = OutputFile.add, ProgressFile.write, answers("out.csv")[0]
    noted = []

    def adding(self, row):
        add(self, row)
        if when == "after the second row" and self.progress.rows == 2:
            raise SystemExit(9)

    def writing(self, progress, pending=b""):
        if noted:
            raise SystemExit(9)
        write(self, progress, pending)
        if pending.startswith(b'{"echodraft_batch"'):
            noted.append(pending)
            if when == "before the move":
                raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "add", adding)
        patch.setattr(ProgressFile, "write", writing)
        assert command(*arguments, "--retry-errors").exit_code == 9
    assert answers("out.csv")[::2] == [first, "C"]
    actor.answers = ["D"]
    assert command(*arguments, "--retry-errors").exit_code == 0
    assert answers("out.csv") == [first, "B", "C", "D"]


def test_a_limit_tries_a_prompt_and_overwrite_starts_again(command, actor):
    Path("in.csv").write_text("id,text\n1,a\n2,b\n3,c\n")
    Path("out.csv").write_text("something else")
    assert "--overwrite" in command(*TABLE, "{text}").said
    actor.answers = ["A", "X", "Y", "Z"]
    assert command(*TABLE, "{text}", "--limit", 1, "--overwrite").exit_code == 0
    assert answers("out.csv") == ["A"]
    assert command(*TABLE, "Say {text}", "--limit", 2, "--overwrite").exit_code == 0
    assert command(*TABLE, "Say {text}", "--limit", 1).exit_code == 0
    assert command(*TABLE, "Say {text}").exit_code == 0
    assert answers("out.csv") == ["X", "Y", "Z"]


def test_a_run_that_cannot_start_overwrites_nothing_and_a_refusal_needs_no_load(command, half_answered, monkeypatch):
    arguments = half_answered()
    Path("out.csv").write_text("changed")

    def load(*_, **__):
        raise SystemExit(7)

    monkeypatch.setattr("echodraft.engine.loading.load_runtime", load)
    assert command(*arguments, "--overwrite").exit_code == 7
    for flags in ((), ("--retry-errors",)):
        assert "it was changed" in command(*arguments, *flags).said
    assert "cannot go with" in command(*arguments, "--retry-errors", "--limit", 1).said
    assert Path("out.csv").read_text() == "changed"
