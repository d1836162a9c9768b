"""Which encoding a user's file is read in."""

import json
import sysconfig
from pathlib import Path

import pytest
from code_pages import SENTENCES
from helpers import ROOT

from echodraft import EchodraftError
from echodraft.util.reading import file_encoding, read_lines, read_text


def read(path, data, named=None):
    path.write_bytes(data)
    return "".join(read_lines(path, file_encoding(path, named)))


def table_of(sentences):
    return "id,review\r\n" + "".join(f'{number},"{text}"\r\n' for number, text in enumerate(sentences))


def test_real_sources_in_ascii_or_utf_8_are_utf_8_with_no_warning(logged):
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*(ROOT / "src").rglob("*.py"), *(ROOT / "docs").glob("*.md"), *library.glob("*.py")]
    assert len(paths) > 200
    assert {file_encoding(path) for path in paths} == {"utf-8"}
    assert not logged()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "x\n",
        "Zoë",
        'print("The beans are ready. See you very soon.")\n',
        (json.dumps({"text": "The parcel came late. " * 3000}) + "\n") * 20 + '{"text": "Zoë"}\n',
        "\x1b(B\x1b[mA log with colours\n",
        "C++ +AGE-x ~{ab~}\n",
        "%PDF-1.4 is how the file begins, says Zoë\n",
        '{"page": "<meta charset=windows-1251>"}\n',
        '<meta charset="windows-1252">Zoë',
    ],
    ids=range(10),
)
def test_whatever_is_valid_utf_8_is_utf_8(tmp_path, logged, text):
    assert read(tmp_path / "a", text.encode()) == read_text(tmp_path / "a") == text
    assert file_encoding(tmp_path / "a") == "utf-8"
    assert not logged()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_the_other_forms_of_unicode(tmp_path, encoding):
    text = table_of(SENTENCES["cp1252"])
    assert read(tmp_path / "a.csv", text.encode(encoding)) == read_text(tmp_path / "a.csv") == text


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_table_in_a_code_page_is_read_rightly(tmp_path, encoding):
    text = table_of(SENTENCES[encoding])
    assert read(tmp_path / "a.csv", text.encode(encoding)) == text


@pytest.mark.parametrize("cell", ["It cost £20", "José", "It’s “fine”", "20°C"])
def test_english_from_excel_is_windows_1252(tmp_path, cell):
    text = table_of(["The parcel came late, and the box was already open."] * 10 + [cell])
    assert read(tmp_path / "a.csv", text.encode("cp1252")) == text


def test_an_unclear_encoding_is_refused_until_it_is_named(tmp_path):
    text = "id,name\n1,Łódź\n"
    with pytest.raises(EchodraftError, match="--encoding"):
        read(tmp_path / "a.csv", text.encode("cp1250"))
    assert read(tmp_path / "a.csv", text.encode("cp1250"), "Windows-1250") == text


@pytest.mark.parametrize("english_rows", [30, 3000])
@pytest.mark.parametrize(("encoding", "name"), [("cp1251", "Ольга Смирнова"), ("gbk", "王小明"), ("cp1253", "Ελένη")])
def test_another_script_among_english_does_not_pass_for_windows_1252(tmp_path, encoding, name, english_rows):
    text = table_of(["The parcel came late, and the box was already open."] * english_rows + [name])
    with pytest.raises(EchodraftError, match="--encoding"):
        read(tmp_path / "a.csv", text.encode(encoding))


def test_a_mark_is_not_text_when_utf_8_is_named(tmp_path):
    assert read(tmp_path / "a.csv", "id\n".encode("utf-8-sig"), "UTF8") == "id\n"


@pytest.mark.parametrize(("named", "cause"), [("klingon", "not a known"), ("hex", "not a known"), ("utf-8", "valid")])
def test_a_wrong_name_is_an_error(tmp_path, named, cause):
    with pytest.raises(EchodraftError, match=cause):
        read(tmp_path / "a.csv", "café au lait".encode("cp1252"), named)
