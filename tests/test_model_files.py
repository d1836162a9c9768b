"""A model's identity, its parts and its draft head, on disk and on a mock of Hugging Face."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import tiny_families as tiny
import tokenizers
from helpers import refusal, report
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from tiny_models import torch_model, write_gguf

from echodraft import EchodraftError
from echodraft.backends.llama.header import read_header
from echodraft.models import head_download, identity
from echodraft.models.finding import find_gguf, find_head
from echodraft.models.identity import content_identity

pytestmark = pytest.mark.usefixtures("own_cache_folder")
PARTS = [f"Garden-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]


def create(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(1_000_000))
    return [folder / name for name in names]


@pytest.mark.parametrize("changed", [0, 1])
def test_one_changed_byte_in_any_part_changes_the_identity(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(identity, "_SETTLED_AFTER_S", -1)
    parts = create(tmp_path, *PARTS)
    before, status = content_identity(parts[0]), parts[changed].stat()
    assert content_identity(create(tmp_path / "copy", *PARTS)[0]) == before
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_block_digest", None)  # it is not read again
        assert content_identity(parts[0]) == before
    with parts[changed].open("rb+") as file:
        file.seek(777_000)
        file.write(b"\1")
    while parts[changed].stat().st_ctime_ns == status.st_ctime_ns:
        parts[changed].touch()
    os.utime(parts[changed], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert content_identity(parts[0]) != before


def test_the_hash_of_a_file_that_was_just_written_is_not_remembered(tmp_path, own_cache_folder, monkeypatch):
    monkeypatch.setattr(identity, "_SETTLED_AFTER_S", 3600)
    content_identity(*create(tmp_path, "m.gguf"))
    assert not own_cache_folder.exists()


@pytest.mark.parametrize("below", ["", "Q4_K_M", "snapshots/abc/Q4_K_M"])
def test_a_split_model_opens_from_any_part_or_a_folder_above(tmp_path, below):
    first, second = create(tmp_path / "Garden-GGUF" / below, *PARTS)
    create(tmp_path / "Garden-GGUF", "mmproj-F16.gguf", "mtp-Garden-Q4_0.gguf", ".cache/Other-Q4_K_M.gguf")
    assert find_gguf(second) == find_gguf(first.parent) == find_gguf(tmp_path / "Garden-GGUF") == first
    first.unlink()
    with pytest.raises(EchodraftError, match=f"lacks {first.name}"):
        find_gguf(second)


def test_a_folder_of_several_models_is_not_guessed_at(tmp_path):
    create(tmp_path, "a/One-Q4_K_M.gguf", "b/Two-Q4_K_M.gguf")
    with pytest.raises(EchodraftError, match="several models"):
        find_gguf(tmp_path)


@pytest.mark.parametrize(
    ("model", "others", "head"),
    [
        ("M-4B-Q4_K_M", ["mtp-M-4B-BF16", "mtp-M-4B-Q2_K", "mtp-M-4B-Q4_0", "mtp-M-4B-Q8_0"], "mtp-M-4B-Q4_0"),
        ("M-4B-Q4_K_M", ["mtp-M-9B-Q4_0", "mtp-M-4B-Coder-Q4_0", "mtp-M-Q4_0", "eagle3-M-4B-Q4_0"], None),
        ("M-4B-Coder-Q8_0", ["mtp-M-4B-Q4_0"], None),
        ("M3.5-UD-Q4_K_XL", ["mtp-m3.5-bf16"], "mtp-m3.5-bf16"),
        ("M.i1-IQ4_XS", ["mtp-M"], "mtp-M"),
        ("Q3_K_M/M-Q3_K_M-00001-of-00001", ["M-mtp-BF16", "M-mtp-Q8_0"], "M-mtp-Q8_0"),
        ("tuned/M-Q4_0", ["mtp-M-Q4_0"], None),
        ("M-Q4_0", ["mtp-M-Q4_0-00001-of-00002"], None),
        ("mtp-M-Q4_0", [], None),
        ("M-mtp-Q4_0", [], None),
        ("Qwen3.8-27B-UD-Q4_K_XL", ["MTP/mtp-Qwen3.8-27B-Q4_0"], "MTP/mtp-Qwen3.8-27B-Q4_0"),
        ("Q8_0/M-Q8_0", ["MTP/M-BF16-MTP", "MTP/M-Q8_0-MTP", "MTP/N-Q4_0-MTP"], "MTP/M-Q8_0-MTP"),
        ("M-Q4_K_M", ["mtp/M-MTP-Q8_0"], "mtp/M-MTP-Q8_0"),
        ("M-Q4_K_M", ["MTP/M-Q8_0"], "MTP/M-Q8_0"),
        ("M-Q4_K_M", ["M-Q8_0-mtp", "M-MTP-Q8_0"], None),
        ("MTP/M-Q8_0-MTP", [], None),
        ("gemma-4-12B-it-qat-UD-Q4_K_XL", ["mtp-gemma-4-12B-it", "mtp-gemma-4-12B"], "mtp-gemma-4-12B-it"),
        ("M-qat-Q4_0", ["mtp-M-Q4_0", "mtp-M-qat-BF16"], "mtp-M-qat-BF16"),
    ],
)
def test_only_a_models_own_head_is_found(tmp_path, model, others, head):
    path, *_ = create(tmp_path, *(f"{name}.gguf" for name in (model, *others)))
    assert find_head(path) == (head and tmp_path / f"{head}.gguf")


class Hub(BaseHTTPRequestHandler):
    """The few routes of Hugging Face that a download uses. The server's `commits` has the files of each."""

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.asked.append(f"{self.command} {path}")
        server.tokens.add(self.headers.get("Authorization"))
        server.answering.wait()
        commit = next((each for each in server.commits if each in path), [*server.commits][-1])
        files = server.commits[commit]
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        lfs = {name: {"size": len(files[name]), "pointerSize": 1, "sha256": h, "oid": h} for name, h in hashes.items()}
        headers = {"X-Repo-Commit": commit}
        if "/resolve/" in path:
            name = path.split("/", 5)[5]
            body, headers["ETag"] = None if name == server.forbidden else files[name], f'"{hashes[name]}"'
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, **lfs[name], "lfs": lfs[name]} for name in files]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name, "lfs": lfs[name]} for name in files]
            body = json.dumps({"id": "some/repo", "sha": commit, "siblings": siblings}).encode()
        self.send_response(403 if body is None else 200)
        for header in (headers | {"Content-Length": len(body or b"")}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.asked, server.tokens, server.forbidden = {}, [], set(), None
        server.url, server.answering = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.answering.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub() as server:
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


MODEL, HEADS = {"M-Q4_K_M.gguf": b"model"}, {"mtp-M-Q4_0.gguf": b"head", "mtp-M-BF16.gguf": b"large"}


def fetched(hub):
    return [Path(line).name for line in hub.asked if line.startswith("GET") and "/resolve/" in line]


@pytest.mark.parametrize("before", ["nothing", "the model", "the model of an older commit"])
def test_a_head_is_downloaded_once_and_the_model_is_not_downloaded_again(hub, before):
    hub.commits["a" * 40] = MODEL if "older" in before else MODEL | HEADS
    if before != "nothing":
        assert find_head(find_gguf("some/repo")) is None
    if "older" in before:
        hub.commits["b" * 40] = MODEL | HEADS
    path = find_gguf("some/repo", head=True)
    assert (path.read_bytes(), find_head(path).read_bytes()) == (b"model", b"head")
    assert fetched(hub) == ["M-Q4_K_M.gguf", "mtp-M-Q4_0.gguf"]
    hub.asked.clear()
    assert (find_gguf("some/repo", head=True), hub.asked) == (path, [])


def test_the_head_of_newer_weights_is_not_taken_and_the_hub_is_not_asked_at_each_load(hub):
    hub.commits["a" * 40] = MODEL
    path = find_gguf("some/repo")
    hub.commits["b" * 40] = {"M-Q4_K_M.gguf": b"retrained"} | HEADS
    assert (find_gguf("some/repo", head=True), find_head(path)) == (path, None)
    hub.asked.clear()
    assert (find_gguf("some/repo", head=True), hub.asked) == (path, [])


@pytest.mark.parametrize("trouble", ["offline", "silent", "forbidden"])
def test_a_model_loads_without_its_head_until_the_hub_is_back(hub, monkeypatch, trouble):
    hub.commits["a" * 40] = MODEL | HEADS
    path = find_gguf("some/repo")
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", trouble == "offline")
        patch.setattr(hub, "forbidden", "mtp-M-Q4_0.gguf" * (trouble == "forbidden"))
        if trouble == "silent":
            patch.setattr(head_download, "_TIMEOUT_S", 0.05)
            hub.answering.clear()
        assert (find_gguf("some/repo", head=True), find_head(path)) == (path, None)
    hub.answering.set()
    assert find_head(find_gguf("some/repo", head=True)).name == "mtp-M-Q4_0.gguf"


@pytest.mark.parametrize("head", ["MTP/Garden-Q8_0-MTP", "mtp/Garden-Q8_0", "MTP-Garden-Q8_0"])
def test_a_head_is_never_taken_for_the_model(hub, monkeypatch, head):
    hub.commits["a" * 40] = {"Garden-UD-Q4_K_XL.gguf": b"model", f"{head}.gguf": b"head"}
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        path = find_gguf("some/repo", head=True)
        assert (path.read_bytes(), find_head(path).read_bytes()) == (b"model", b"head")
        assert find_gguf(path.parent) == path
        assert find_gguf(f"some/repo:{Path(head).name}") == find_head(path)
        with pytest.raises(EchodraftError, match="has no Q8_0 file"):
            find_gguf("some/repo:Q8_0")


@pytest.mark.parametrize("name", ["Garden-Q8_0-mtp", "Garden-MTP-Q8_0", "Garden-mtp-Q8_0"])
def test_a_whole_model_may_have_mtp_in_its_name(hub, name):
    hub.commits["a" * 40] = {f"{name}.gguf": b"model", "MTP/Garden-Q8_0-MTP.gguf": b"head"}
    assert find_gguf("some/repo:Q8_0").read_bytes() == b"model"


@pytest.fixture
def mirrored(tmp_path):
    """Yield a mirror, a stand-in for Hugging Face itself, and an environment that names both."""
    with mock_hub() as mirror, mock_hub() as origin:
        origin.commits["a" * 40] = {}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"MODEL_ENDPOINT": f"{mirror.url}/", "LLAMA_CACHE": str(tmp_path / "llama")}
        environment |= {"HF_ENDPOINT": origin.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "of-the-mirror"}
        yield mirror, origin, environment


def test_llama_cpps_mirror_and_folder_are_used_for_a_model_and_its_head(tmp_path, mirrored):
    mirror, origin, environment = mirrored
    model, head = tiny.with_head(tmp_path, "MTP file")
    mirror.commits["a" * 40] = {"M-Q4_K_M.gguf": model.read_bytes(), "MTP/mtp-M-Q4_0.gguf": head.read_bytes()}
    arguments = ("-hf", "some/repo", "-p", "Hi", "-n", 2, "-c", 64, "-t", 1, "--no-general-corpus")
    assert report("generate", *arguments, env=environment)["head"] == "MTP from mtp-M-Q4_0.gguf"
    assert mirror.tokens == {"Bearer of-the-mirror"}
    assert origin.tokens <= {None}
    assert not any("some/repo" in request for request in origin.asked)
    listed = report("models", env=environment)["models"]
    assert [Path(each["path"]).is_relative_to(tmp_path / "llama") for each in listed] == [True, True]
    assert "must begin with http" in refusal("generate", "-hf", "a/b", "Hi", env=environment | {"MODEL_ENDPOINT": "x"})


def test_the_transformers_back_end_uses_the_mirror_and_the_folder(tmp_path, mirrored):
    mirror, origin, environment = mirrored
    torch_model("attention").save_pretrained(tmp_path / "tiny")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], special_tokens=["<unk>", "<s>", "</s>"])
    files = {file.name: file.read_bytes() for file in (tmp_path / "tiny").iterdir()}
    mirror.commits["a" * 40] = files | {"tokenizer.json": tokenizer.to_str().encode()}
    arguments = ("-hf", "some/repo", "--backend", "transformers", "--no-general-corpus")
    assert report("generate", *arguments, "-p", "Hi", "-n", 2, "-c", 64, "-t", 1, env=environment)
    assert origin.tokens <= {None}
    assert list((tmp_path / "llama").glob("models--some--repo/snapshots/*/model.safetensors"))


def test_a_shared_blob_is_freed_with_the_last_model_that_has_it(command, tmp_path, monkeypatch):
    cache = tmp_path / "hub"
    for name in ("one", "two"):
        (blob,) = create(cache / f"models--me--{name}", "blobs/" + "e" * 64)
        (snapshot := blob.parents[1] / "snapshots" / ("0" * 40)).mkdir(parents=True)
        (snapshot / "m-Q8_0.gguf").symlink_to(f"../../blobs/{blob.name}")
        size = blob.stat().st_size
        assert publish_blob_to_shared_store(blob_path=str(blob), xet_hash="f" * 64, cache_dir=cache, expected_size=size)
    monkeypatch.setenv("LLAMA_CACHE", str(cache))
    assert "share the rest" in command("models", "--remove", "me/one:Q8_0").said
    assert find_gguf("me/two:Q8_0").stat().st_size == size
    assert command("models", "--remove", "me/two:Q8_0").exit_code == 0
    assert sum(file.lstat().st_size for file in cache.rglob("*") if not file.is_dir()) < 1000


def test_models_lists_what_is_on_disk_and_removes_one(command, tmp_path, own_cache_folder, monkeypatch):
    repository = tmp_path / "hub/models--me--tiny-GGUF"
    for folder in (
        snapshot := repository / "snapshots" / ("0" * 40),
        repository / "blobs",
        own_cache_folder / "models",
    ):
        folder.mkdir(parents=True)
    for blob, name in enumerate(["t-Q8_0.gguf", "t-Q4_K_M-00001-of-00002.gguf", "t-Q4_K_M-00002-of-00002.gguf"]):
        (repository / f"blobs/{blob}").write_bytes(b"x" * 10)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    (own_cache_folder / "models/me--small-Q8_0.gguf").write_bytes(b"x")
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "hub"))
    listed = {each["name"]: each["bytes"] for each in json.loads(command("models", "--json").stdout)["models"]}
    assert listed == {"me/small": 1, "me/tiny-GGUF:Q4_K_M": 20, "me/tiny-GGUF:Q8_0": 10}
    assert command("models", "--remove", "../hub").exit_code == 1
    assert command("models", "--remove", "me/tiny-GGUF:Q4_K_M").exit_code == 0
    assert [path.name for path in (*snapshot.iterdir(), *repository.glob("blobs/*"))] == ["t-Q8_0.gguf", "0"]


def test_a_header_is_read_again_when_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SETTLED_AFTER_S", -1)
    path = tmp_path / "model.gguf"
    architectures = []
    for kind in ("attention", "recurrent"):
        write_gguf(path, kind)
        architectures.append(read_header(path).architecture)
    assert all(architectures) and architectures[0] != architectures[1]
