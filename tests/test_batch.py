"""echodraft batch"""

import csv
import io
import json
import random
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, wait_until
from openai.types.chat import ChatCompletion
from tiny_models import write_gguf

import echodraft
from echodraft.backends.llama import LlamaBackend
from echodraft.batch.output import Output

LABEL = {"type": "object", "properties": {"label": {"enum": ["good", "bad"]}, "stars": {"type": "integer"}}}
LABEL["required"] = ["label", "stars"]
TABLE = ("batch", "-i", "in.csv", "-o", "out.csv", "-p")


def cells(name="out.csv", separator=","):
    return list(csv.reader(io.StringIO(Path(name).read_bytes().decode("utf-8-sig"), newline=""), delimiter=separator))


def rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def tiny(tmp_path):
    return ("-m", write_gguf(tmp_path / "tiny.gguf", "attention"), "-t", 1, "--no-general-corpus", "-n", 12)


@pytest.mark.parametrize(
    ("data", "separator"),
    [
        ('Id,Review text\n00001,"café, ""x""\nnext"\n00002,€5\n'.encode(), ","),
        ('Reviews;\r\n;\r\nId;Review text\r\n00001;"café, ""x""\r\nnext"\r\n;\r\n\r\n00002;€5'.encode("cp1252"), ";"),
        ('Review text\nId, Review text\n00001, "café, ""x""\nnext"\n00002, €5\n'.encode("utf-8-sig"), ","),
        ('sep=|\nId|Review text\n00001|"café, ""x""\nnext"\n00002|€5\n'.encode("utf-16"), "|"),
    ],
    ids=["clean", "Excel in Europe", "typed, under a title that is a column's name", "declared"],
)
def test_a_table_as_people_save_it(command, actor, data, separator):
    Path("in.csv").write_bytes(data)
    actor.answers = ["one", "two"]
    assert command(*TABLE, 'Like {"a": 1}: {review_text}').exit_code == 0
    assert cells(separator=separator) == [
        ["Id", "Review text", "answer", "finish_reason", "error"],
        ["00001", 'café, "x"\nnext', "one", "stop", ""],
        ["00002", "€5", "two", "stop", ""],
    ]
    assert 'Like {"a": 1}: café, "x"\nnext' in actor.prompts[0]


def test_a_schemas_fields_become_columns_and_the_model_is_shown_it(command, actor):
    Path("in.csv").write_text("label,text\nmine,{label}\n")
    Path("label.json").write_text(json.dumps(LABEL))
    actor.answers = ['{"label": "bad", "stars": -2}']
    assert command(*TABLE, "Rate: {text}", "--schema", "label.json").exit_code == 0
    assert cells() == [
        ["label", "text", "label_2", "stars", "finish_reason", "error"],
        ["mine", "{label}", "bad", "-2", "stop", ""],
    ]
    assert actor.prompts[0].index(json.dumps(LABEL)) < actor.prompts[0].index("Rate: {label}")


def test_bad_rows_fail_in_their_places_and_no_cell_is_a_formula(command, actor):
    Path("in.csv").write_text(f'=n,text\n1,a,b\n2,\n@3,{"x" * 20_000}\n4,"a"b\n-5,+x\n6,long\n')
    actor.answers = ["=SUM(A1)", "y" * 20]
    assert command(*TABLE, "{text}", "-n", 10).exit_code == 1
    header, *found = cells()
    assert header[0] == "'=n" and found[2][0] == "'@3"
    for row, cause in zip(found, ["line 2: it has more cells", "is empty", "too long", "not valid CSV"], strict=False):
        assert cause in row[-1]
    assert found[4:] == [["-5", "'+x", "'=SUM(A1)", "stop", ""], ["6", "long", "y" * 10, "length", ""]]


def test_a_jsonl_table_keeps_its_values(command, actor):
    Path("in.jsonl").write_text('{"id": "007", "text": ["a", 1]}\n\nnonsense\n{"id": 8}\n')
    actor.answers = ["=é"]
    assert command("batch", "-i", "in.jsonl", "-o", "out.jsonl", "-p", "{text}").exit_code == 1
    first, broken, lacking = rows("out.jsonl")
    assert first == {"id": "007", "text": ["a", 1], "answer": "=é", "finish_reason": "stop", "error": None}
    assert "line 3: not valid JSON" in broken["error"] and "has no 'text'" in lacking["error"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "names no column"),
        ("text\n", "no rows"),
        ("", "empty"),
        ("text,text\n1,2", "two columns"),
        ('id,text\n1,"open\n2,b\n', "line 2.*quote"),
        ("PK\0\0", "not text"),
        ('[{"text": 1}]', "one JSON array"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_before_the_model_is_loaded(command, text, cause):
    Path("in.csv").write_text(text)
    with pytest.raises(echodraft.EchodraftError, match=cause):
        raise command(*TABLE, "{text}", "-m", "missing.gguf").exception
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_openais_batch_file(command, actor):
    chat = {"method": "POST", "url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Hi"}]}}
    lines = [
        {"custom_id": "a", **chat},
        {"custom_id": "b", **chat, "url": "/v1/embeddings"},
        {"custom_id": "a", **chat},
        {"custom_id": "c", **chat, "body": chat["body"] | {"top_p": 7}},
        {"custom_id": "d", "url": "/v1/responses", "body": {"input": "Hi", "stream": True}},
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)) + "\n{")
    actor.answers = ["one", "two"]
    assert command("batch", "-i", "in.jsonl", "-o", "out.jsonl").exit_code == 1
    found = rows("out.jsonl")
    assert [(row["custom_id"], row["response"]["status_code"], bool(row["error"])) for row in found] == [
        ("a", 200, False),
        ("b", 404, True),
        ("a", 400, True),
        ("c", 400, True),
        ("d", 200, False),
        (None, 400, True),
    ]
    assert ChatCompletion.model_validate(found[0]["response"]["body"]).choices[0].message.content == "one"


def test_each_row_gets_what_it_gets_alone_and_shares_its_start(command, tiny):
    texts = [f"text {number} " * number for number in range(1, 12)]
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert (
        command("batch", *tiny, "-i", "in.jsonl", "-o", "out.jsonl", "-p", "{text}", "--temp", 1, "-s", 5).exit_code
        == 0
    )
    with echodraft.load(tiny[1], slots=1, general_corpus=False) as engine:
        alone = [engine.generate(text, 12, 1, 5, chat=True, draft=False, cache_prompt=False).text for text in texts]
    assert [row["answer"] for row in rows("out.jsonl")] == alone


@pytest.mark.parametrize(("flags", "slots"), [((), 8), (("-np", 3), 3)])
def test_eight_rows_run_at_once_unless_told_otherwise(command, tiny, monkeypatch, flags, slots):
    passes, forward = [], LlamaBackend.forward
    monkeypatch.setattr(LlamaBackend, "forward", lambda self, entries: passes.append(entries) or forward(self, entries))
    Path("in.csv").write_text("text\n" + "".join(f"row {number}\n" for number in range(24)))
    assert command(*TABLE, "{text}", *tiny, "-n", 60, *flags).exit_code == 0
    assert max(map(len, passes)) == slots


def test_a_run_that_stops_at_any_write_ends_with_the_same_file(command, tiny, monkeypatch):
    Path("in.csv").write_text("text\n" + "".join(f'"row\n{number}"\n' for number in range(6)))
    assert command("batch", *tiny, "-i", "in.csv", "-o", "whole.csv", "-p", "{text}").exit_code == 0
    choose, save, stops = random.Random(0), Output._save, 0

    def dying(output):
        """The row is in the file, or a part of it is, and has not been noted."""
        if output.progress.length > getattr(output, "noted", 1e9) and choose.random() < 0.6:
            output._file.truncate(choose.randint(output.noted, output.progress.length))
            raise SystemExit(9)
        output.noted = output.progress.length
        save(output)

    monkeypatch.setattr(Output, "_save", dying)
    while command(*TABLE, "{text}", *tiny, "-np", choose.randint(1, 3)).exit_code:
        stops += 1
    assert stops > 3 and Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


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
