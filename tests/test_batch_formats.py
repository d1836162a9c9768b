"""`echodraft batch` on workbooks, Parquet, gzip and JSON arrays."""

import datetime
import gzip
import json
import random
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from batch_files import cells, rows

from echodraft.tools.inputs.json_array import array_rows

DAY, MOMENT = datetime.date(2024, 2, 29), datetime.datetime(2024, 3, 1, 9, 30)
SCORE = {"type": "object", "properties": {"score": {"type": "integer"}}, "required": ["score"]}


def batch(command, source, output, *flags, prompt="{text}"):
    return command("batch", "-i", source, "-o", output, "-p", prompt, *flags)


def write_workbook(name, *lines, title="Reviews"):
    workbook = openpyxl.Workbook()
    workbook.active.title = title
    for line in lines:
        workbook.active.append(line)
    workbook.save(name)
    return workbook


def values(name):
    return [list(row) for row in openpyxl.load_workbook(name).active.values]


def test_a_workbook_keeps_its_types_and_formats_and_no_text_becomes_a_formula(command, actor):
    lines = [["Reviews of May"], [], ["id", "text", "day", "price", "ok"], ["007", "Cold.", DAY, 2.5, True]]
    workbook = write_workbook("in.xlsx", *lines, [], [12, "=A1", MOMENT, None, False, "a note"])
    workbook.active["B6"].data_type = "s"
    workbook.active["A6"].number_format = "00000"
    workbook.create_sheet("Notes").append(["other"])
    workbook.save("in.xlsx")
    actor.answers = ['=HYPERLINK("x")', "a\x1b[0m_x0041_b"]
    done = batch(command, "in.xlsx", "out.xlsx", prompt="{text} on {day}")
    assert done.exit_code == 0, done.said
    assert "only Reviews is read" in done.said
    assert "Cold. on 2024-02-29 " in actor.prompts[0]
    header, first, second = values("out.xlsx")
    assert header == ["id", "text", "day", "price", "ok", None, "answer", "finish_reason", "error"]
    assert first == ["007", "Cold.", datetime.datetime(2024, 2, 29), 2.5, True, None, '=HYPERLINK("x")', "stop", None]
    assert second[:7] == [12, "=A1", MOMENT, None, False, "a note", "a_x001B_[0m_x005F_x0041_b"]
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert (sheet.title, sheet["A3"].number_format) == ("Reviews", "00000")
    assert "f" not in {cell.data_type for row in sheet for cell in row}


def test_parquet_columns_are_copied_exactly_and_answers_are_typed(command, actor):
    table = pyarrow.table(
        {
            "id": pyarrow.array([1, 2, 3], pyarrow.uint8()),
            "text": pyarrow.array(["Cold.", None, "Warm."]).dictionary_encode(),
            "at": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns", "UTC")),
            "price": [Decimal("1.10"), None, Decimal("2.25")],
            "tags": [["a"], [], None],
        }
    )
    pyarrow.parquet.write_table(table, "in.parquet", row_group_size=2)
    Path("score.json").write_text(json.dumps(SCORE))
    actor.answers = ['{"score": 1}', '{"score": 5}'] * 2
    assert batch(command, "in.parquet", "out.parquet", "--schema", "score.json").exit_code == 1
    written, read = map(pyarrow.parquet.read_table, ("out.parquet", "in.parquet"))
    assert written.schema.types[:5] == read.schema.types
    assert written["at"].equals(read["at"])
    for name in ("id", "text", "price", "tags"):
        assert written[name].to_pylist() == read[name].to_pylist()
    assert (written["score"].type, written["score"].to_pylist()) == (pyarrow.int64(), [1, None, 5])
    assert "line 2" in written["error"][1].as_py()
    batch(command, "in.parquet", "out.jsonl", "--schema", "score.json")
    assert '"price": 1.10, "tags": ["a"]' in Path("out.jsonl").read_text()


def test_other_inputs_get_the_types_that_change_no_cell(command, actor):
    Path("in.jsonl").write_text(
        '{"text": "a", "n": 1, "x": 1, "big": 9007199254740993, "mixed": 1, "long": 0.12345678901234567890}\n'
        '{"text": "b", "n": 2, "x": 2.5, "big": 1, "mixed": "007"}\n'
    )
    Path("in.csv").write_text("id,text\n007,a\n")
    actor.answers = ["Yes."] * 5
    for source, output in (("in.jsonl", "out.parquet"), ("in.jsonl", "out.xlsx"), ("in.csv", "csv.xlsx")):
        assert batch(command, source, output).exit_code == 0
    first = pyarrow.parquet.read_table("out.parquet").to_pylist()[0]
    assert list(first.values())[1:6] == [1, 1.0, 9007199254740993, "1", "0.12345678901234567890"]
    assert values("out.xlsx")[1][1:6] == [1, 1, "9007199254740993", 1, "0.12345678901234567890"]
    assert values("csv.xlsx")[1][0] == "007"


def test_two_columns_of_one_name_both_reach_a_csv(command, actor):
    write_workbook("in.xlsx", ["n", "text", "n"], [1, "é", 2])
    actor.answers = ["Yes."]
    assert batch(command, "in.xlsx", "out.csv").exit_code == 0
    assert cells()[1][:4] == ["1", "é", "2", "Yes."]
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_a_workbook_goes_on_after_a_limit_and_an_edited_one_is_left_alone(command, actor):
    write_workbook("in.xlsx", ["text"], ["a"], ["b"], ["c"])
    actor.answers = ["A", "B", "C"]
    assert "goes on to all 3" in batch(command, "in.xlsx", "out.xlsx", "--limit", 2).said
    assert [row[1] for row in values("out.xlsx")] == ["answer", "A", "B"]
    assert batch(command, "in.xlsx", "out.xlsx").exit_code == 0
    assert [row[1] for row in values("out.xlsx")] == ["answer", "A", "B", "C"]
    write_workbook("out.xlsx", ["my own work"])
    assert "is left alone" in batch(command, "in.xlsx", "out.xlsx").said
    assert values("out.xlsx") == [["my own work"]]
    actor.answers = ["D"]
    assert batch(command, "in.xlsx", "out.xlsx", "--overwrite", "--limit", 1).exit_code == 0
    assert [row[1] for row in values("out.xlsx")] == ["answer", "D"]


def test_what_cannot_be_read_or_held_is_refused_before_the_model_is_loaded(command):
    write_workbook("formula.xlsx", ["text"], ["=1+1"])
    twice = write_workbook("twice.xlsx", ["text"], ["a"])
    twice.create_sheet("June").append(["text"])
    twice.save("twice.xlsx")
    write_workbook("other.xlsx", ["body"], ["a"])
    Path("cut.xlsx").write_bytes(Path("other.xlsx").read_bytes()[:900])
    Path("cut.parquet").write_bytes(b"PAR1\x15" + bytes(50))
    Path("cut.csv.gz").write_bytes(gzip.compress(b"text\n" + b"a\n" * 99)[:-12])
    Path("long.csv").write_text(f"text\n{'a' * 40_000}\n")
    before = set(Path().iterdir())
    for source, cause in (
        ("formula.xlsx", "formula in A2"),
        ("twice.xlsx", "Reviews and June"),
        ("other.xlsx", "names no column"),
        ("cut.xlsx", "as an Excel workbook"),
        ("cut.parquet", "as Parquet"),
        ("cut.csv.gz", "cut off or damaged"),
        ("long.csv", "32,767 characters"),
    ):
        done = batch(command, source, "out.xlsx", "-m", "missing.gguf")
        assert done.exit_code == 1
        assert cause in done.said
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("packed", [False, True])
def test_an_array_gives_the_rows_of_jsonl_gzipped_or_not(command, actor, indent, packed):
    records = [{"text": "a]\n", "n": {"m": [1, 2]}}, {"text": "é, {b}"}]
    data = json.dumps(records, indent=indent).encode()
    Path("in.json.gz" if packed else "in.json").write_bytes(gzip.compress(data) if packed else data)
    actor.answers = ["A", "B"]
    assert batch(command, "in.json.gz" if packed else "in.json", "out.jsonl").exit_code == 0
    new = {"finish_reason": "stop", "error": None}
    assert rows("out.jsonl") == [each | {"answer": answer} | new for each, answer in zip(records, "AB", strict=True)]


def test_a_gzipped_csv_in_a_code_page_is_read_as_the_plain_one_is(command, actor):
    Path("in.csv.gz").write_bytes(
        gzip.compress("id;text\r\n1;Un café très léger, s'il vous plaît\r\n".encode("cp1252"))
    )
    actor.answers = ["Oui."]
    assert batch(command, "in.csv.gz", "out.csv").exit_code == 0
    assert cells(separator=";")[1][:3] == ["1", "Un café très léger, s'il vous plaît", "Oui."]


def test_an_array_reads_alike_however_it_is_cut_into_pieces():
    choose = random.Random(0)
    records = [{"n": 10**30 + number, "text": '"], ' * number} for number in range(20)]
    text = json.dumps([*records, 12345], indent=1)
    for _ in range(50):
        cuts = [0, *sorted(choose.sample(range(1, len(text)), choose.choice([1, 30, 900]))), len(text)]
        *found, last = array_rows((text[start:end] for start, end in pairwise(cuts)), "in")
        assert [json.loads(row.text) for row in found] == records
        assert [row.line for row in found] == list(range(2, 82, 4))
        assert (last.text, last.fault) == ("12345", "not a JSON object")
