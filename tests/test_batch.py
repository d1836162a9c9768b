"""echodraft batch"""

import json
import lzma
import zipfile
from pathlib import Path

import pytest
from anthropic.types.messages import MessageBatchIndividualResponse
from batch_files import TABLE, cells, rows, tiny_flags
from openai.types.chat import ChatCompletion

import echodraft
from echodraft.backends.llama.backend import LlamaBackend

LABEL = {"type": "object", "properties": {"label": {"enum": ["good", "bad"]}, "stars": {"type": "integer"}}}
LABEL["required"] = ["label", "stars"]


@pytest.fixture
def tiny(tmp_path):
    return tiny_flags(tmp_path)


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
    line_end = "\r\n" if b"\r" in data else "\n"
    assert cells(separator=separator) == [
        ["Id", "Review text", "answer", "finish_reason", "error"],
        ["00001", f'café, "x"{line_end}next', "one", "stop", ""],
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
    Path("in.csv").write_text(f'=n,text\n1,a,b\n2,\n@SUM(3),{"x" * 20_000}\n"4"a\n-5,+x(1)\n6,long\n')
    actor.answers = ["=SUM(A1)", "y" * 20]
    assert command(*TABLE, "{text}", "-n", 10).exit_code == 1
    header, *found = cells()
    assert header[0] == "'=n" and found[2][0] == "'@SUM(3)" and found[3][0] == '"4"a'
    for row, cause in zip(found, ["line 2: it has more cells", "is empty", "too long", "not valid CSV"], strict=False):
        assert cause in row[-1]
    assert found[4:] == [["-5", "'+x(1)", "'=SUM(A1)", "stop", ""], ["6", "long", "y" * 10, "length", ""]]


@pytest.mark.parametrize(
    "cell", ["=1+1", " =A1", "\t=A1", "+1+1", "-2+3", "@SUM(A1)", "+ LOG10 (A1)", "+cmd|' /C x'!A0"]
)
def test_a_cell_that_would_compute_is_made_text(command, actor, cell):
    Path("in.jsonl").write_text(json.dumps({"text": cell}))
    actor.answers = ["- one"]
    assert command("batch", "-i", "in.jsonl", "-o", "out.csv", "-p", "{text}").exit_code == 0
    assert cells()[1][:2] == [f"'{cell}", "'- one"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('1,"Great" product,x', ["1", '"Great" product', "x"]),
        ('1,"He said "hi", then left","a, ""b"""', ["1", '"He said "hi", then left"', 'a, "b"']),
        ('1,"5" disk",6" pipe', ["1", '"5" disk"', '6" pipe']),
        (r'1,"say \"hi\"",', ["1", r'"say \"hi\""', ""]),
        ('1,"a" ,x', ["1", '"a" ', "x"]),
    ],
)
def test_a_row_with_a_stray_quote_keeps_its_cells(command, actor, line, expected):
    Path("in.csv").write_text(f"id,text,more\n{line}\n2,b,c\n")
    actor.answers = ["one", "two"]
    assert command(*TABLE, "{text}").exit_code == 0
    assert cells()[1:] == [[*expected, "one", "stop", ""], ["2", "b", "c", "two", "stop", ""]]
    assert expected[1] in actor.prompts[0]


NUMBERS = ["12345678901234567890.123456789", "1e999", "-0", "1.10", "1E5", "9" * 5000, '{"a": [0.10, true]}']


def test_jsonl_numbers_pass_through_as_they_are_written(command, actor):
    Path("in.jsonl").write_text("".join(f'{{"n":{number},"s":"\\u00e9"}}\n' for number in NUMBERS))
    actor.answers = ["ok"] * 2 * len(NUMBERS)
    for name in ("out.jsonl", "out.csv"):
        assert command("batch", "-i", "in.jsonl", "-o", name, "-p", "<{n}>").exit_code == 0
    assert Path("out.jsonl").read_text().splitlines() == [
        f'{{"n":{number},"s":"\\u00e9", "answer": "ok", "finish_reason": "stop", "error": null}}' for number in NUMBERS
    ]
    assert [row[0] for row in cells()[1:]] == NUMBERS
    assert all(f"<{number}>" in prompt for number, prompt in zip(NUMBERS, actor.prompts, strict=False))


@pytest.mark.parametrize(
    "line", ['{"text": "b",', "[1, 2]", '{"text": 1, "text": 2}', '{"text":' + "[" * 900 + "]" * 900 + "}"]
)
def test_a_line_that_is_no_row_is_kept_in_its_error(command, actor, line):
    Path("in.jsonl").write_text(f'{{"text": "a"}}\n{line}\n')
    actor.answers = ["one"]
    assert command("batch", "-i", "in.jsonl", "-o", "out.jsonl", "-p", "{text}").exit_code == 1
    assert rows("out.jsonl")[1]["error"].endswith(f"It reads: {line}")


def test_a_value_that_is_cut_off_is_an_error_and_a_whole_one_keeps_its_digits(command, actor):
    Path("in.csv").write_text("text\na\nb\n")
    actor.answers = ["123456789", "0.10"]
    assert command(*TABLE, "{text}", "--schema", '{"type": "number"}', "-n", 6).exit_code == 1
    cut, whole = cells()[1:]
    assert cut[:3] == ["a", "", "length"] and "cut off at 6 tokens" in cut[3]
    assert whole == ["b", "0.10", "stop", ""]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{Note}} {notes}", "{Note} N"),
        ("{{notes}} {{{notes}}}", "{notes} {N}"),
        ('{{"a": {{"b": "{notes}"}}}}', '{"a": {"b": "N"}}'),
        ('{"a": {"notes": 1}} {"a": {notes}}', '{"a": {"notes": 1}} {"a": N}'),
        ("{name: string} if (x) { y(); } {} {...} { {notes}", "{name: string} if (x) { y(); } {} {...} { N"),
        ("{Price ($)} {Q1: Rating} { vendor_name }", "5 4 V"),
    ],
)
def test_braces_that_are_text(command, actor, template, prompt):
    Path("in.csv").write_text("Notes,Vendor name,Price ($),Q1: Rating\nN,V,5,4\n")
    actor.answers = ["one"]
    assert command(*TABLE, template).exit_code == 0
    assert actor.prompts == [f"{prompt} \x01"]


@pytest.mark.parametrize("name", ["Note", "Price (€)", " Note ", "vendor.name", "Q1: Ratings", "0", "Notes:>9", "名前"])
def test_an_unknown_placeholder_is_refused_before_the_model_is_loaded(command, name):
    Path("in.csv").write_text("Notes,Vendor name,Price ($),Q1: Rating\nN,V,5,4\n")
    done = command(*TABLE, f"{{{name}}} {{Vendor name}}", "-m", "missing.gguf")
    assert done.exit_code == 1 and f"has no column {name!r}" in done.said and f"{{{{{name}}}}}" in done.said
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        *((f"out.{suffix}", ["-p", "{text}"]) for suffix in ("ods", "XLS", "json", "csv.gz")),
        ("out.csv", []),
    ],
)
def test_a_format_that_is_not_written_is_refused_before_the_model_is_loaded(command, output, flags):
    Path("in.jsonl").write_text('{"text": "a", "custom_id": "a", "body": {}}')
    done = command("batch", "-i", "in.jsonl", "-o", output, *flags, "-m", "missing.gguf")
    assert done.exit_code == 1 and f"cannot be written as {Path(output).suffix}" in done.said
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize("flags", [["-p", "{text}"], []])
def test_an_archive_that_is_not_read_is_refused_by_name(command, flags):
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("rows.csv", "text")
    Path("in.jsonl.xz").write_bytes(lzma.compress(b'{"text": "a"}'))
    assert "workbook" in command("batch", "-i", "in.zip", "-o", "out.jsonl", *flags).said
    assert "compressed with xz" in command("batch", "-i", "in.jsonl.xz", "-o", "out.jsonl", *flags).said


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
        ('[{"text": 1},\n{"text": 2', "line 2.*cut off"),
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


def test_anthropics_batch_file(command, actor):
    params = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "Name a pea."}]}
    long = params | {"messages": [{"role": "user", "content": "x" * 20_000}]}
    lines = [{"custom_id": name, "params": each} for name, each in [("a", params), ("b", long), ("a", params)]]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)) + "\n{")
    actor.answers = ["Snap."]
    assert command("batch", "-i", "in.jsonl", "-o", "out.jsonl").exit_code == 1
    *found, broken = rows("out.jsonl")
    answered, too_long, repeated = map(MessageBatchIndividualResponse.model_validate, found)
    assert (answered.custom_id, answered.result.message.content[0].text) == ("a", "Snap.")
    assert too_long.custom_id == "b" and too_long.result.error.error.message.startswith("prompt is too long")
    assert "same custom_id" in repeated.result.error.error.message
    assert broken["result"]["error"]["error"]["message"].startswith("line 4")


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
    monkeypatch.setattr(
        LlamaBackend, "forward", lambda self, batch: passes.append(batch.entries) or forward(self, batch)
    )
    Path("in.csv").write_text("text\n" + "".join(f"row {number}\n" for number in range(24)))
    assert command(*TABLE, "{text}", *tiny, "-n", 60, *flags).exit_code == 0
    assert max(map(len, passes)) == slots
