"""`edit` on real source files, in the encodings and with the line ends that people save them in."""

import json
import random
import subprocess
import sysconfig
from pathlib import Path

import pytest
from code_pages import SENTENCES
from editors import Editor
from helpers import ROOT

from echodraft.tools.edit.code_blocks import file_in
from echodraft.tools.edit.source_file import SourceFile

LIBRARY = Path(sysconfig.get_path("stdlib"))
SOURCES = [*sorted((ROOT / "src").rglob("*.py")), *sorted((ROOT / "docs").glob("*.md")), *sorted(LIBRARY.glob("*.py"))]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


def saved(text, encoding, line_end):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    return (mark + text.replace("\n", line_end)).encode(encoding)


def commented(encoding):
    """Return a module of the standard library, with comments in the encoding's language."""
    text = (LIBRARY / "keyword.py").read_text("ascii")
    if encoding == "ascii":
        return text
    return "".join(f"# {sentence}\n" for sentence in SENTENCES.get(encoding, SENTENCES["gbk"]) * 6) + text


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["ascii", *UNICODE, *SENTENCES])
def test_only_the_edited_line_changes_its_bytes(command, actor, encoding, line_end):
    actor.__class__ = Editor
    text, path = commented(encoding), Path("words.py")
    changed = text.replace("'lambda'", "'function'")
    assert changed != text
    path.write_bytes(saved(text, encoding, line_end))
    actor.answers = [f"{text}```", f"{changed}```"]
    same = command("edit", path, "-p", "Keep it.", "--write")
    assert text in actor.prompts[0]
    assert (same.exit_code, same.stdout, path.read_bytes()) == (0, "", saved(text, encoding, line_end))
    assert command("edit", path, "-p", "Rename lambda.", "--write").exit_code == 0
    assert path.read_bytes() == saved(changed, encoding, line_end)


def test_a_named_encoding_is_read_and_written(command, actor):
    actor.__class__ = Editor
    Path("a.py").write_bytes("city = 'Łódź'\n".encode("cp1250"))
    actor.answers = ["city = 'Łódź, Gdańsk'\n```"]
    assert command("edit", "a.py", "-p", "Add a city.", "--write", "--encoding", "cp1250").exit_code == 0
    assert Path("a.py").read_bytes() == "city = 'Łódź, Gdańsk'\n".encode("cp1250")


def test_every_real_file_comes_back_whole_from_an_answer_that_repeats_it():
    checked = 0
    for path in SOURCES:
        if path.read_bytes().strip():
            file = SourceFile(path)
            block = file_in(f"`````text\n{file.text}`````\nAs in:\n```\nx\n```\n", "`````", file.text)
            assert file.content_of(block.text).encode() == path.read_bytes(), path
            checked += 1
    assert checked > 200


def scrambled(text, generator):
    """Remove, add and change a few lines, the first and the last among them."""
    lines = text.splitlines(keepends=True)
    for index in [0, -1, *(generator.randrange(len(lines)) for _ in range(8))]:
        lines[index] = generator.choice(["", f"new = 1\n{lines[index]}", "changed()\n"])
    return "".join(lines)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["ascii", "utf-8", "utf-8-sig", *SENTENCES])
def test_git_applies_the_diff_with_the_result_of_write(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.chdir(tmp_path)
    generator, path = random.Random(f"{encoding}{line_end}"), Path("my words.py")
    for text in (commented(encoding), commented(encoding).rstrip()):
        path.write_bytes(saved(text, encoding, line_end))
        file = SourceFile(path)
        content = file.content_of(scrambled(file.text, generator))
        subprocess.run(["git", "apply", "--whitespace=nowarn"], input=file.patch(content), check=True)
        patched = path.read_bytes()
        path.write_bytes(saved(text, encoding, line_end))
        file.write(content)
        assert patched == path.read_bytes() != saved(text, encoding, line_end)


def test_the_diff_of_a_long_file_whose_lines_repeat_holds_only_what_changed(tmp_path):
    text = json.dumps([{"id": number, "active": True, "tags": []} for number in range(2000)], indent=1) + "\n"
    (tmp_path / "a.json").write_text(text)
    file, changed = SourceFile(tmp_path / "a.json"), text.replace('"id"', '"key"')
    diff = file.diff(file.content_of(changed))
    assert (diff.count("\n-  "), diff.count("\n+  "), file.loss_in(changed)) == (2000, 2000, None)
