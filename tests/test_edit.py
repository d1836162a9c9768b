"""echodraft edit and echodraft chat"""

import os
import pty
import subprocess
from pathlib import Path

import pytest
from families import Actor
from helpers import CODE, COMMAND, run


class Editor(Actor):
    """Its turn has been begun for it, with the line that opens the code block."""

    def __call__(self, history):
        start = history.index(1) + 1 if 1 in history else len(history)
        begun = bytes(history[start:]).partition(b"\n")
        return super().__call__([*history[:start], *begun[2]] if begun[1] else [])


@pytest.fixture
def editor(actor):
    actor.__class__ = Editor
    return actor


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"x = 1\ny = 2\n", b"total = 1\nz = 3\ny = 2\n"),
        (b"x = 1\r\ny = 2", b"total = 1\r\nz = 3\r\ny = 2"),
        (b"\xef\xbb\xbfx = 1\r\n\r\ny = 2\n", b"\xef\xbb\xbftotal = 1\r\nz = 3\r\ny = 2\n"),
        ("x = 1\ny = 2\n".encode("utf-16"), "total = 1\nz = 3\ny = 2\n".encode("utf-16")),
    ],
)
def test_a_file_keeps_its_line_ends_encoding_and_permissions(command, editor, before, after):
    (path := Path("real.py")).write_bytes(before)
    path.chmod(0o750)
    Path("notes.py").symlink_to(path)
    editor.answers = ["total = 1\nz = 3\ny = 2\n```\nThat is all:\n```\nx\n```"] * 2
    shown = command("edit", "notes.py", "-p", "Rename x")
    assert "\n+total = 1\n" in shown.stdout and path.read_bytes() == before
    assert editor.prompts[0].index("x = 1\n") < editor.prompts[0].index("Rename x")
    assert command("edit", "notes.py", "-p", "Rename x", "--write").exit_code == 0
    assert (path.read_bytes(), path.stat().st_mode & 0o777, Path("notes.py").is_symlink()) == (after, 0o750, True)


def test_the_diff_applies_and_a_files_own_fences_stay(command, editor):
    Path("a.md").write_text("Run:\n```\nold\n```\nEnd")
    editor.answers = ["Run:\n```\nnew\n```\nEnd\n````"]
    subprocess.run(["git", "apply"], input=command("edit", "a.md", "-p", "Renew").stdout_bytes, check=True)
    assert Path("a.md").read_text() == "Run:\n```\nnew\n```\nEnd"


@pytest.mark.parametrize(
    ("answer", "cause"), [("z" * 50 + "\n```", "cut off"), ("half a fi", "ended before"), ("\n```", "empty file")]
)
def test_a_doubtful_answer_is_not_written_and_the_next_file_is_still_edited(command, editor, answer, cause):
    for name in "ab":
        Path(name).write_text("x\n")
    editor.answers = [answer, "y\n```"]
    done = command("edit", "a", "b", "-p", "Change", "--write", "-n", 30)
    assert (done.exit_code, cause in done.said, Path("a").read_text(), Path("b").read_text()) == (1, True, "x\n", "y\n")


def test_a_file_that_changed_meanwhile_is_left_alone(command, editor):
    class Meddling(list):
        def pop(self, index):
            Path("a").write_text("mine\n")
            return "y\n```"

    Path("a").write_text("x\n")
    editor.answers = Meddling()
    done = command("edit", "a", "-p", "Change", "--write")
    assert (done.exit_code, Path("a").read_text(), [*Path().iterdir()]) == (1, "mine\n", [Path("a")])


def test_a_real_model_gives_a_file_back(model, tmp_path):
    (path := tmp_path / "prices.py").write_text(CODE)
    assert run("edit", path, "-m", model, "-p", "Keep it as it is.", "--write").returncode == 0
    assert "def total_price(items, tax_rate):" in path.read_text() and "```" not in path.read_text()


def test_ctrl_c_stops_an_answer_and_keeps_the_chat(model):
    pid, terminal = pty.fork()
    if not pid:
        arguments = ["chat", "-m", str(model), "--no-draft", "--ignore-eos", "-n", "400", "-c", "512"]
        os.execvpe("env", ["env", "--default-signal=INT", *COMMAND, *arguments], os.environ | {"TERM": "dumb"})

    def say(keys, until):
        os.write(terminal, keys)
        shown = b""
        while until not in shown:
            shown += os.read(terminal, 4096)
        return shown

    say(b"", b"> ")
    say(b"Tell me of the colour of grass.\r", b" is")
    say(b"\x03", b"> ")
    assert b"too long" in say(b"more " * 460 + b"\r", b"/clear")  # which it is only after the first question
    os.write(terminal, b"/exit\r")
    assert os.waitpid(pid, 0)[1] == 0
