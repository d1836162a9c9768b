"""Requests that never finish, and a server that starts or is told to stop."""

import select
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from families import Actor, acting, serving_in_process
from helpers import ROOT, serving, wait_until
from scripted import ScriptedBackend, repeats, runtime_on
from sdk_types import COMPLETIONS, streamed
from stage import ASKING, staged
from tiny_models import write_gguf

from echodraft.backends.base import PassFailed
from echodraft.server import connections, lifecycle, uploads


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes", queue=1)


def sending(url, text):
    client = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)
    client.sendall(text.encode())
    return client


def half_a_body(size, key="key"):
    headers = f"Host: localhost\r\nx-api-key: {key}\r\nContent-Length: {2 * size}"
    return f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n{' ' * size}"


def status_of(client):
    return int(client.recv(12).split()[1])


def test_unfinished_bodies_share_a_bound_on_memory_and_small_requests_still_get_in(stage, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BUFFERED_BYTES", 35_000)
    with ExitStack() as stack:
        waiting = {stack.enter_context(sending(stage.url, half_a_body(10_000))) for _ in range(12)}
        while len(waiting) > 3:
            refused = select.select(list(waiting), [], [], 60)[0]
            assert {status_of(client) for client in refused} == {429}
            waiting -= set(refused)
        assert stage.ask(COMPLETIONS, prompt="a" * 6000, max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("text", "status"),
    [(half_a_body(9), b"408"), (half_a_body(9, "wrong"), b"401"), (half_a_body(9)[:40], b""), ("", b"")],
    ids=["body", "refused body", "headers", "nothing"],
)
def test_a_request_that_never_finishes_is_closed(stage, monkeypatch, text, status):
    monkeypatch.setattr(uploads, "PATIENCE_S", 0.1)
    monkeypatch.setattr(connections, "UNANSWERED_S", 0.1 if status != b"408" else 60)
    with sending(stage.url, text) as client, client.makefile("rb") as reply:
        assert reply.read()[9:12] == status


def test_a_slow_answer_keeps_its_connection(stage, monkeypatch):
    monkeypatch.setattr(connections, "UNANSWERED_S", 0.3)
    monkeypatch.setattr(Actor, "__call__", lambda *given, call=Actor.__call__: time.sleep(0.5) or call(*given))
    body = {"prompt": "a", "max_tokens": 1}
    assert httpx.post(stage.url + COMPLETIONS, json=body, headers={"x-api-key": "key"}, timeout=60).status_code == 200


@pytest.mark.parametrize("route", ASKING)
@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_a_shutdown_cuts_is_an_error(monkeypatch, route, stream):
    def slowly(history):
        begun.set()
        time.sleep(0.005)
        return actor(history)

    monkeypatch.setattr(lifecycle, "GRACE_S", 0)
    actor, begun = Actor(), threading.Event()
    actor.answers, body = ["a" * 9000], ASKING[route] | {"stream": stream, "draft": False}
    with ThreadPoolExecutor(1) as pool, serving_in_process(acting("hermes", slowly)) as url:
        asked = pool.submit(httpx.post, url + route, json=body, timeout=60, trust_env=False)
        assert begun.wait(60)
    reply = asked.result()
    last = streamed(reply)[-1] if stream else reply.json()
    assert last.get("response", last)["error"]["message"] == "The server is shutting down."
    assert reply.status_code == (200 if stream else 503)


@pytest.mark.parametrize("sign", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_saves_and_exits_quietly_while_a_body_is_half_sent(tmp_path, monkeypatch, sign):
    monkeypatch.setenv("LLAMA_API_KEY", "key")
    model, folder = write_gguf(tmp_path / "tiny.gguf", "attention"), tmp_path / "kept"
    flags = ("-t", 1, "--no-general-corpus", "--cache-dir", folder, "-lcd", tmp_path / "d.edc")
    with (
        serving("-m", model, *flags, "--no-pace", "--reasoning-budget", 9) as server,
        sending(server.url, half_a_body(9)) as client,
        httpx.Client(base_url=server.url, headers={"Via": "1.1 proxy"}, timeout=60, trust_env=False) as http,
    ):
        assert http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 401
        for token in (7, 8):  # the first is saved at once, and the second is not yet due
            body = {"prompt": [token] * 100, "max_tokens": 3, "ignore_eos": True, "stream": True}
            reply = http.post(COMPLETIONS, json=body, headers={"x-api-key": "key"})
            assert "predicted_n" in reply.text and "  \n" not in reply.text
        server.send_signal(sign)
        assert (status_of(client), server.wait(60)) == (503, 0)
        assert all(f" 127.0.0.1 {COMPLETIONS}: " in line for line in server.stderr)
    assert len(list(folder.glob("*.prompt"))) == 2 and (tmp_path / "d.edc").exists()


def test_a_server_reads_an_old_prompt_file_again_before_any_request(tmp_path, monkeypatch):
    monkeypatch.setattr("echodraft.decoding.housekeeping._QUIET_S", 0.1)
    backend = ScriptedBackend(repeats)
    shutil.copy(ROOT / "tests/fixtures/prompt-1.prompt", old := tmp_path / f"{'0' * 24}.prompt")
    with serving_in_process(runtime_on(backend, cache_dir=tmp_path)):
        wait_until(lambda: not old.exists())
    assert len(backend.held[0]) > 190 and len(list(tmp_path.glob("*.prompt"))) == 1


@pytest.mark.parametrize(("failures", "status"), [(1, 200), (99, 503)])
def test_health_tells_a_back_end_that_fails_every_pass_from_one_that_failed_once(failures, status):
    backend, left = ScriptedBackend(repeats), iter(range(failures))
    forward = backend.forward

    def failing(entries):
        if next(left, None) is not None:
            raise PassFailed("The device was lost.")
        return forward(entries)

    backend.forward = failing
    with serving_in_process(runtime_on(backend)) as url:
        assert httpx.post(url + COMPLETIONS, json={"prompt": "a", "max_tokens": 2}).status_code == 500
        assert httpx.get(url + "/health").status_code == status
        backend.forward = forward
        httpx.post(url + COMPLETIONS, json={"prompt": "a", "max_tokens": 2}).raise_for_status()
        assert httpx.get(url + "/health").status_code == 200
