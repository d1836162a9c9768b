"""`echodraft batch` on tables of ordinary size, made of this project's own manual and code, and of prose."""

import codecs
import csv
import io
import json
import random
from pathlib import Path

import pytest
from batch_files import TABLE, cells, rows
from helpers import ROOT

PROSE = {
    "french": [
        "La commande est arrivée très tôt, mais le colis était déjà ouvert.",
        "Zoë a goûté la crème brûlée : « délicieuse », pour 7 €.",
        "Le garçon n\u2019a pas répondu à notre première question.",
    ],
    "russian": [
        "Заказ пришёл вовремя, но коробка была сильно помята.",
        "Очень вежливый персонал, обязательно вернёмся ещё раз.",
        "Цена высокая, зато качество действительно хорошее.",
    ],
    "polish": [
        "Przesyłka dotarła późno, a pudełko było zgniecione.",
        "Obsługa była bardzo miła, na pewno wrócę tu jesienią.",
        "Świetna jakość, choć cena mogłaby być niższa.",
    ],
    "greek": [
        "Η παραγγελία έφτασε νωρίς, αλλά το κουτί ήταν ανοιχτό.",
        "Πολύ ευγενικό προσωπικό, θα ξαναέρθουμε σίγουρα.",
    ],
    "chinese": [
        "订单按时到了。但是包装已经破损。",
        "服务员非常热情。我们下次还会再来。",
        "价格有点高。不过质量确实很好。",
    ],
    "japanese": [
        "注文は予定どおり届きましたが、箱が壊れていました。",
        "店員さんがとても親切で、また来たいと思います。",
    ],
}
AWKWARD = [
    "007",
    "1.10",
    "1e5",
    "+44 (20) 7946-0018",
    "@anna thanks",
    "- a bullet",
    " padded ",
    'a "b", c',
    "a\r\nb",
    "",
]


def project_text(pattern):
    """Return paragraphs in ASCII, with all their quotes, commas, braces and line ends."""
    texts = (path.read_text("utf-8") for path in sorted(ROOT.glob(pattern)))
    paragraphs = (paragraph for text in texts for paragraph in text.split("\n\n"))
    # One that begins with a sign may be a formula, which gets an apostrophe.
    return [text for text in paragraphs if text.isascii() and text.strip()[:1].isalpha() and len(text) < 600]


def table_of(texts, count=150):
    choose = random.Random(0)
    body = [[f"{number:05}", choose.choice(texts), AWKWARD[number % len(AWKWARD)]] for number in range(count)]
    return [["id", "text", "note"], *body]


def save_csv(table, encoding, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(table)
    Path("in.csv").write_bytes(text.getvalue().encode(encoding))


def check_passed_through(table, actor, separator=","):
    assert [row[:3] for row in cells(separator=separator)] == table
    assert actor.prompts == [f"{row[0]}: {row[1]} \x01" for row in table[1:]]


@pytest.fixture(autouse=True)
def answers(actor, logged):
    actor.answers = ["é"] * 200


@pytest.mark.parametrize("pattern", ["docs/*.md", "src/echodraft/tools/batch/*.py"])
def test_an_ascii_table_gets_no_mark_and_no_warning(command, actor, caplog, pattern):
    save_csv(table := table_of(project_text(pattern)), "ascii")
    assert command(*TABLE, "{id}: {text}").exit_code == 0
    check_passed_through(table, actor)
    assert Path("out.csv").read_bytes().startswith(b"id,") and cells()[1][3] == "é"
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_unicode_table(command, actor, encoding):
    save_csv(table := table_of([text for texts in PROSE.values() for text in texts]), encoding)
    assert command(*TABLE, "{id}: {text}").exit_code == 0
    check_passed_through(table, actor)
    assert Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8) == (encoding != "utf-8")


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("language", "encoding"),
    [
        ("french", "cp1252"),
        ("russian", "cp1251"),
        ("polish", "cp1250"),
        ("greek", "cp1253"),
        ("chinese", "gbk"),
        ("japanese", "cp932"),
    ],
)
def test_a_table_in_a_code_page_is_read_rightly_or_refused(command, actor, language, encoding, named):
    save_csv(table := table_of(PROSE[language], 60), encoding, ";")
    done = command(*TABLE, "{id}: {text}", *(["--encoding", encoding] if named else []))
    if done.exit_code:
        assert not named and "--encoding" in done.said and not Path("out.csv").exists()
    else:
        check_passed_through(table, actor, ";")


def test_utf8_that_shows_only_at_the_end_of_a_long_file(command, actor):
    notes = " ".join(project_text("docs/*.md"))[:8000]
    table = [{"name": name, "notes": notes} for name in ["Anna"] * 60 + ["Zoë"]]
    Path("in.jsonl").write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table).encode())
    assert command("batch", "-i", "in.jsonl", "-o", "out.jsonl", "-p", "{name}").exit_code == 0
    assert rows("out.jsonl") == [row | {"answer": "é", "finish_reason": "stop", "error": None} for row in table]
    assert actor.prompts[-1] == "Zoë \x01"
