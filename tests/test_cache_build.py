"""Building caches from corpora as people really keep them."""

import gzip
import json
import random
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from helpers import CODE, refusal, report, run
from tiny_models import write_gguf
from typer.testing import CliRunner

from echodraft.backends.llama import bulk_tokenizer
from echodraft.backends.llama.bulk_tokenizer import BulkTokenizer
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.cli.main import app
from echodraft.drafting.ngram_files.build import tokenise
from echodraft.drafting.ngram_files.corpus import find_files, read_documents
from echodraft.models.tokenizer import PROBE_TEXT

TEXT = "café crème\nnaïve façade\n" * 3
AWKWARD = "".join(
    random.Random(0).choices([*PROBE_TEXT.split(" "), " ", " ", "\t'size", "\x04.", "<|im_end|>"], k=6000)
)


def read(path):
    skipped = []
    return ["".join(document) for document in read_documents(path, lambda _: None, skipped.append)], skipped


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((encoding, TEXT.encode(encoding)) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "latin-1")),
        ("crlf", TEXT.replace("\n", "\r\n").encode()),
        ("packed.gz", gzip.compress(TEXT.encode())),
        ("rows.jsonl", b"\n" + json.dumps({"text": TEXT}).encode()),
        (
            "chat.jsonl.gz",
            gzip.compress(json.dumps({"messages": [{"role": "user", "content": TEXT}]}).encode("utf-16")),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_reads_the_same(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read(tmp_path / name) == ([TEXT], [])


def test_what_is_skipped_is_named(tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\0\0\0\1")
    (tmp_path / "b.jsonl").write_text('{"text": "ok"}\n{oops\n{"id": 1}\n')
    assert read(tmp_path / "a.png") == ([], [f"{tmp_path}/a.png: binary"])
    documents, skipped = read(tmp_path / "b.jsonl")
    assert (documents, [reason.split(", ")[1][:6] for reason in skipped]) == (["ok"], ["line 2", "line 3"])


def test_folders_honour_gitignore(tmp_path):
    for name in (".git/config", "src/a.py", "src/a.log", "src/keep.log", "src/build/b.py", "c.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / ".gitignore").write_text("*.log\nbuild/\n")
    (tmp_path / "src/.gitignore").write_text("!keep.log\n")
    (tmp_path / "src/loop").symlink_to(tmp_path)

    def names(pattern):
        return [path.name for path in find_files([f"{tmp_path}/{pattern}"])]

    assert names("") == ["c.py", "a.py", "keep.log"]
    assert names("src") == ["a.py", "keep.log"]
    assert names("src/build") == ["b.py"]
    assert names("src/*.log") == ["a.log", "keep.log"]


def test_hidden_files_are_skipped_unless_named(tmp_path):
    (folder := tmp_path / ".project").mkdir()
    (folder / ".ssh").mkdir()
    for name in ("a.py", ".env", ".ssh/key"):
        (folder / name).write_text("x")
    (folder / "b.py").symlink_to("a.py")
    (folder / "key").symlink_to(".ssh/key")

    def found(pattern):
        skipped = []
        return [path.name for path in find_files([f"{folder}/{pattern}"], skipped.append)], len(skipped)

    assert found("") == (["a.py", "b.py"], 3)
    assert found(".env") == found(".e*") == ([".env"], 0)
    assert found(".ssh") == (["key"], 0)


@pytest.fixture
def public_folder():
    """One that everyone may enter, which pytest's own are not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_cache_of_private_files_is_private(public_folder, monkeypatch, mode):
    monkeypatch.chdir(public_folder)
    write_gguf(public_folder / "tiny.gguf", "attention")
    (public_folder / "plain").touch()
    (public_folder / "text").write_text(CODE)
    (public_folder / "text").chmod(mode)
    for command in ("build text -m tiny.gguf -o a", "merge a -o b", "export b -o c"):
        assert CliRunner().invoke(app, ["cache", *command.split()]).exit_code == 0
    expected = 0o600 if mode == 0o600 else (public_folder / "plain").stat().st_mode & 0o777
    assert [(public_folder / name).stat().st_mode & 0o777 for name in "abc"] == [expected] * 3


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_cutting_a_text_changes_no_token(kind, tokenizer, tmp_path):
    tokenizer = tokenizer if kind == "byte-level" else open_tokenizer(write_gguf(tmp_path / "tiny.gguf", "attention"))
    blocks = [AWKWARD[at : at + 101] for at in range(0, len(AWKWARD), 101)]
    parts = [tokens for tokens, _ in tokenise([blocks], tokenizer, BulkTokenizer(tokenizer, 0).encode, 2)]
    assert len(parts) > 100
    assert np.concatenate(parts).tolist() == tokenizer.encode(AWKWARD, control=True)


def test_the_fast_tokenizer_gives_the_same_ids_or_is_dropped(tokenizer):
    text = CODE * 100 + AWKWARD
    bulk = BulkTokenizer(tokenizer, 10**9)
    assert bulk.encode(text).tolist() == tokenizer.encode(text, control=True)
    assert bulk.library == "tokie"
    bulk._fast = lambda pieces: [np.zeros(1, np.int32) for _ in pieces]
    with pytest.raises(bulk_tokenizer.Disagreement):
        bulk.encode(CODE * 4000)
    assert bulk.encode(CODE * 4000).tolist() == tokenizer.encode(CODE * 4000)
    assert bulk.library == "llama.cpp"


def test_merged_parts_equal_one_build(model, tmp_path):
    (tmp_path / "a.txt").write_text(CODE)
    (tmp_path / "b.txt").write_text(TEXT + CODE, "utf-8")
    for output, inputs in (("whole", ["*.txt"]), ("a", ["a.txt"]), ("b", ["b.txt"])):
        report("cache", "build", "-m", model, "--ngram-max", 8, "-t", 2, "-o", output, *inputs, cwd=tmp_path)
    report("cache", "merge", "-o", "merged", "b", "a", cwd=tmp_path)
    assert (tmp_path / "merged").read_bytes() == (tmp_path / "whole").read_bytes()


def test_info_shows_text_without_the_model(model, tmp_path):
    report("cache", "build", "-m", model, "-o", tmp_path / "c", "-", stdin=b" one two three" * 5)
    assert report("cache", "info", tmp_path / "c")["commonest"][0] | {"tokens": 0} == {
        "text": " one two three",
        "tokens": 0,
        "count": 5,
    }
    assert "' one two three'" in run("cache", "info", tmp_path / "c").stdout


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [("x.gz", gzip.compress(CODE.encode())[:-9], "cut off"), ("x", b"", "no text"), ("x", None, "does not exist")],
    ids=["cut", "empty", "missing"],
)
def test_a_failed_build_keeps_the_old_file(model, tmp_path, name, data, cause):
    (tmp_path / "old").write_text("old")
    if data is not None:
        (tmp_path / name).write_bytes(data)
    assert cause in refusal("cache", "build", "-m", model, "-o", "old", name, cwd=tmp_path)
    assert (tmp_path / "old").read_text() == "old"


def test_a_late_disagreement_of_the_fast_tokenizer_spoils_nothing(model, tmp_path, monkeypatch):
    def drifting(tokenizer):
        calls = count()
        return lambda pieces: [tokenizer.encode_array(each, control=True)[next(calls) > 0 :] for each in pieces]

    def built(name):
        arguments = ["cache", "build", str(tmp_path / "text"), "-m", str(model), "-o", str(tmp_path / name), "-t", "1"]
        return CliRunner().invoke(app, arguments).output, (tmp_path / name).read_bytes()

    (tmp_path / "text").write_text("".join(f"line {number} of the text\n" for number in range(40_000)))
    expected = built("exact.edc")[1]
    monkeypatch.setattr(bulk_tokenizer, "_WORTH_SETTING_UP", 0)
    monkeypatch.setattr(bulk_tokenizer, "_matching_tokie", drifting)
    said, found = built("fast.edc")
    assert "Starting again" in said
    assert found == expected
