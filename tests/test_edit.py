"""echodraft edit and echodraft chat"""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from editors import Editor
from helpers import CODE, COMMAND, run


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
    assert "\n+total = 1\n" in shown.stdout.replace("\ufeff", "") and path.read_bytes() == before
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


def functions(count, name="n"):
    return "".join(f"def bed{number}({name}):\n    return {name} * {number}\n\n\n" for number in range(count))


@pytest.fixture
def edited(command, editor):
    """Has the model answer for one file under --write, and returns the run, with what the file then holds."""

    def edit(text, answer, *flags, name="notes.txt"):
        Path(name).write_text(text, "utf-8")
        editor.answers = [answer]
        done = command("edit", name, "-p", "Change it.", "--write", *flags)
        done.text = Path(name).read_text("utf-8")
        return done

    return edit


def test_an_ascii_file_gains_utf_8(edited):
    done = edited('print("The beans are ready. See you soon.")\n', 'print("Les fèves sont prêtes ✓")\n```')
    assert (done.text, "warning" in done.said) == ('print("Les fèves sont prêtes ✓")\n', False)


@pytest.mark.parametrize(("removed", "written"), [(4, True), (5, False), (20, False)])
@pytest.mark.parametrize("start", [0, 7, 20])
def test_an_answer_that_loses_five_lines_in_one_place_needs_force(edited, start, removed, written):
    lines = [f"step({number})\n" for number in range(20 + removed)]
    text, shorter = "".join(lines), "".join(lines[:start] + lines[start + removed :])
    done = edited(text, f"{shorter}```")
    assert f"-{lines[start]}" in done.stdout
    assert (done.exit_code, done.text, "--force" in done.said) == ((0, shorter, False) if written else (1, text, True))
    assert edited(text, f"{shorter}```", "--force").text == shorter


def test_lines_added_elsewhere_do_not_hide_a_loss(edited):
    assert edited(functions(8), "import os\n" * 30 + functions(6) + "```").text == functions(8)


def test_a_blank_line_that_stays_does_not_hide_a_loss(edited):
    text = "start\na\nb\nc\n\nd\ne\nf\nend\n"
    assert edited(text, "start\n\nend\n```").text == text


def test_small_removals_in_many_places_are_written(edited):
    text = "".join(f"# Step {number}\nstep({number})\n" for number in range(10))
    bare = "".join(f"step({number})\n" for number in range(10))
    assert edited(text, f"{bare}```").text == bare


def test_without_write_a_loss_is_shown_and_named(command, editor):
    Path("a.py").write_text(functions(8))
    editor.answers = [functions(1) + "```"]
    done = command("edit", "a.py", "-p", "Change it.")
    assert (done.exit_code, "-def bed7" in done.stdout, "removes lines 5 to 32" in done.said) == (0, True, True)


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(
    "placeholder",
    [
        "# ... the other functions stay as they are ...",
        "// Rest of the code remains the same",
        "<!-- unchanged -->",
        "...",
        "[Remaining sections omitted]",
        "def bed1(count): ...",
        "def bed1(count):\n    pass  # same as before",
    ],
)
def test_a_placeholder_never_takes_the_place_of_code(edited, placeholder, count):
    answer = f"{functions(1, 'count')}{placeholder}\n"
    done = edited(functions(count), f"{answer}```")
    assert (done.exit_code, done.text) == (1, functions(count))
    assert repr(placeholder.splitlines()[-1].strip()) in done.said
    assert edited(functions(count), f"{answer}```", "--force").text == answer


def test_such_a_comment_is_written_where_no_code_is_missing(edited):
    answer = f"# ... the other functions stay as they are ...\n{functions(8, 'count')}"
    assert edited(functions(8), f"{answer}```").text == answer


@pytest.mark.parametrize("name", ["notes.txt", "notes.md"])
@pytest.mark.parametrize("after", ["", "\n\nI added it.", "\nUse it so:\n```\nsow 3\n```\n", "\n\n```sh\nsow 3\n```"])
@pytest.mark.parametrize(
    "answer",
    [
        "Sow with:\n```\nsow count\n```\nThen water.\nThen wait.\n",
        "Sow n.\nThen water.\n```\nwater\n```\n\nThen wait.\n",
        "```\nsow\n```\nSow n.\n```sh\nwater\n```\nThen water.\nThen wait.\n",
        "Sow n.\nThen water.\nThen wait.\n```\nsleep 9\n```\n",
        "Sow n.\nThen water.\nThen wait.\nAs in:\n```\nsleep 9\n```\nDone.\n",
        "Sow count.\nThen water.\nThen wait.\n",
    ],
)
def test_a_file_may_gain_code_blocks_and_be_explained(edited, answer, after, name):
    assert edited("Sow n.\nThen water.\nThen wait.\n", f"{answer}```{after}", name=name).text == answer


def test_an_inner_fence_does_not_close_a_file_that_the_model_left_open(edited):
    text = "Sow n.\nThen water.\nThen wait.\n"
    done = edited(text, "Sow n.\n```\nsow\n```\nThen water.\nThen wait.\n")
    assert (done.exit_code, done.text) == (1, text)


@pytest.mark.parametrize("language", ["python", ""])
@pytest.mark.parametrize("order", ["snippet whole", "whole snippet", "snippet whole snippet"])
def test_of_several_blocks_the_whole_file_is_taken(command, actor, order, language):
    Path("a.py").write_text(functions(2))
    blocks = {"snippet": "def bed0(count):\n", "whole": functions(2, "count")}
    actor.answers = ["".join(f"The {name}:\n```{language}\n{blocks[name]}```\n" for name in order.split())]
    assert command("edit", "a.py", "-p", "Rename n.", "--reasoning", "on", "--write").exit_code == 0
    assert Path("a.py").read_text() == blocks["whole"]


def test_blocks_that_can_be_read_in_two_ways_are_refused(command, actor):
    Path("a.py").write_text(functions(2))
    actor.answers = [f"```\ndef bed0(count):\n```\nHere is all of it.\n```\n{functions(2, 'count')}```"]
    done = command("edit", "a.py", "-p", "Rename n.", "--reasoning", "on", "--write")
    assert (done.exit_code, "unclear" in done.said, Path("a.py").read_text()) == (1, True, functions(2))


def test_a_model_that_runs_on_is_said_to(edited):
    done = edited("x\n", "x\n" * 600)
    assert (done.text, "ran on" in done.said, "Raise -n" in done.said) == ("x\n", True, False)


def test_a_hard_link_stays_one_file_and_is_edited_once(command, editor):
    Path("a").write_text("a long first line\n")
    os.link("a", "b")
    editor.answers = ["short\n```"]
    assert command("edit", "a", "b", "-p", "Change", "--write").exit_code == 0
    assert Path("a").samefile("b") and Path("b").read_text() == "short\n"


def test_extended_attributes_stay(edited):
    Path("notes.txt").touch()
    try:
        os.setxattr("notes.txt", "user.origin", b"garden")
    except (AttributeError, OSError):
        pytest.skip("This file system has no extended attributes.")
    assert edited("x\n", "y\n```").text == "y\n"
    assert os.getxattr("notes.txt", "user.origin") == b"garden"


def test_a_loop_of_links_is_an_error(command):
    Path("a").symlink_to("a")
    assert "a is a loop of symbolic links" in command("edit", "a", "-p", "Change", "--write").said


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(
    "mishap",
    [
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))",
    ],
    ids=["kill", "full disk"],
)
def test_a_mishap_while_writing_leaves_a_whole_file_and_no_other(tmp_path, mishap, linked):
    (tmp_path / "project").mkdir()
    path = tmp_path / "project/a"
    path.write_bytes(b"old")
    if linked:
        os.link(path, tmp_path / "b")
    code = (
        "import os, pathlib, resource, signal, sys; from echodraft.tools.edit.overwriting import overwrite\n"
        f"{mishap}\noverwrite(pathlib.Path(sys.argv[1]), b'old', b'new' * 99)"
    )
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True)
    assert done.returncode == -9 or (b"left alone" in done.stderr and path.read_bytes() == b"old")
    assert path.read_bytes() in (b"old", b"new" * 99)
    assert [*path.parent.iterdir()] == [path]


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
