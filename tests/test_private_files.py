"""Who may read the files that hold users' text, and who may write them at one time."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import CODE

from echodraft import EchodraftError
from echodraft.util.locks import Lock, try_lock, try_lock_beside
from echodraft.util.writing import check_writable, mode_like, write_text


def permissions(path):
    return Path(path).stat().st_mode & 0o777


@pytest.fixture(autouse=True)
def usual_umask():
    former = os.umask(0o022)
    yield
    os.umask(former)


@pytest.mark.parametrize("source", ["-", "private", "private/notes.py", "link.py"])
def test_a_corpus_from_a_pipe_or_a_private_folder_is_private(command, model, source):
    Path("private").mkdir(0o700)
    Path("private/notes.py").write_text(CODE)
    Path("link.py").symlink_to("private/notes.py")
    Path("old.edc").touch(0o644)
    for output in ("new.edc", "old.edc"):
        assert command("cache", "build", "-m", model, "-o", output, source, input=CODE).exit_code == 0
        assert permissions(output) == 0o600


def test_only_what_everyone_can_reach_is_public(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    public = Path("/etc/hosts")
    assert mode_like([public]) == 0o666
    assert mode_like([public, tmp_path / "pipe"]) == 0o600


@pytest.mark.parametrize(("former", "expected"), [(None, 0o600), (0o644, 0o600), (0o660, 0o660)])
def test_a_report_is_private_unless_it_was_shared_with_a_group(tmp_path, former, expected):
    path = tmp_path / "report.html"
    if former:
        path.touch()
        path.chmod(former)
    write_text(path, "Dear Ann")
    assert permissions(path) == expected


def test_a_loop_of_links_is_no_place_to_write(tmp_path):
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(EchodraftError, match="loop of symbolic links"):
        check_writable(tmp_path / "a")
    with pytest.raises(EchodraftError, match="loop of symbolic links"):
        write_text(tmp_path / "a", "text")


@pytest.mark.parametrize(
    "arguments", ["cache build -o a.edc loop", "cache export loop -o a", "batch -i loop -o a -p x"]
)
def test_a_loop_of_links_is_no_input(command, arguments):
    Path("loop").symlink_to("loop")
    done = command(*arguments.split())
    assert (done.exit_code, "symbolic links" in done.said) == (1, True)


@pytest.mark.parametrize("platform", ["linux", "win32"])
@pytest.mark.parametrize("lock", [try_lock, try_lock_beside])
def test_a_lock_keeps_others_out_until_it_is_released(tmp_path, monkeypatch, platform, lock):
    path = tmp_path / "out.progress"
    path.touch()
    monkeypatch.setattr("echodraft.util.locks.sys", type("System", (), {"platform": platform}))
    with ExitStack() as second:
        with ExitStack() as first:
            assert lock(path, first) is Lock.ACQUIRED
            assert lock(path, second) is Lock.BUSY
        assert lock(path, second) is Lock.ACQUIRED
