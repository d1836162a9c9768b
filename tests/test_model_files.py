"""A model's identity, its parts and its draft head, on disk and on a mock of Hugging Face."""

import hashlib
import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import huggingface_hub.hf_api
import pytest

from echodraft import EchodraftError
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.asked, server.forbidden, server.answering = {}, [], None, threading.Event()
        server.answering.set()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("huggingface_hub.scan_cache_dir", _scanner(tmp_path / "hub"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.answering.set()
        server.shutdown()


def _scanner(folder, scan=huggingface_hub.scan_cache_dir):
    return lambda: scan(folder)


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
            patch.setattr(head_download, "_PATIENCE_S", 0.05)
            hub.answering.clear()
        assert (find_gguf("some/repo", head=True), find_head(path)) == (path, None)
    hub.answering.set()
    assert find_head(find_gguf("some/repo", head=True)).name == "mtp-M-Q4_0.gguf"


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
    monkeypatch.setattr("huggingface_hub.scan_cache_dir", partial(huggingface_hub.scan_cache_dir, tmp_path / "hub"))
    listed = {each["name"]: each["bytes"] for each in json.loads(command("models", "--json").stdout)["models"]}
    assert listed == {"me/small": 1, "me/tiny-GGUF:Q4_K_M": 20, "me/tiny-GGUF:Q8_0": 10}
    assert command("models", "--remove", "../hub").exit_code == 1
    assert command("models", "--remove", "me/tiny-GGUF:Q4_K_M").exit_code == 0
    assert [path.name for path in (*snapshot.iterdir(), *repository.glob("blobs/*"))] == ["t-Q8_0.gguf", "0"]
