"""Starting the servers that are raced, on loopback, and timing their answers at the client."""

import argparse
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.harness.processes import ECHODRAFT
from echodraft.util.machine import default_threads

SETTLE_S = 0.1  # for the last server's threads to stop spinning
OURS = "echodraft"
IK = "ik_llama.cpp"
LLAMA_SERVER = "llama-server"
PEERS = (IK, LLAMA_SERVER)
OUR_SERVER = (*ECHODRAFT, "serve")
GREEDY = {"temperature": 0, "top_k": 1}
IK_FLAGS = ("-rtr", "-mqkv", "-muge", "-thp")  # repacking gains it a fifth, and the others a few percent


class TimedAnswer(NamedTuple):
    text: str
    tokens: int
    prefill_s: float  # until the first text arrived
    decode_s: float  # from then until the last


def add_race_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that prepare_data.py made")
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, required=True)


def server_command(
    args: argparse.Namespace, program: str, flags: str, slots: int = 1, n_ctx: int = 2048
) -> list[object]:
    """Any `program` but a peer is echodraft. The prompt cache is off, since no server meets a prompt twice."""
    if program == IK:
        start = [args.ik, *IK_FLAGS]
    elif program == LLAMA_SERVER:
        start = [args.llama_server]
    else:
        start = OUR_SERVER
    if program in PEERS:
        n_ctx *= slots  # a peer divides its context among its slots
    settings = ["-t", default_threads(), "-np", slots, "-c", n_ctx, "--cache-ram", 0]
    return [*start, "-m", args.model, *settings, *flags.split()]


def complete(server: httpx.Client, prompt: list[int] | str, limit: int, sampling: dict = GREEDY) -> TimedAnswer:
    """Time one streamed answer."""
    request = {"prompt": prompt, "max_tokens": limit, **sampling}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    arrivals = []
    text = ""
    tokens = 0
    started = time.perf_counter()
    with server.stream("POST", "/v1/completions", json=request) as reply:
        for line in reply.raise_for_status().iter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            if chunk.get("usage"):
                tokens = chunk["usage"]["completion_tokens"]
            piece = "".join(choice["text"] for choice in chunk.get("choices", []))
            if piece:
                arrivals.append(time.perf_counter())
                text += piece
    if not arrivals:
        arrivals.append(time.perf_counter())
    return TimedAnswer(text, tokens, prefill_s=arrivals[0] - started, decode_s=arrivals[-1] - arrivals[0])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command: Sequence[object]) -> Iterator[httpx.Client]:
    """Start a server on loopback, and yield a client once it is healthy."""
    port = free_port()
    arguments = [str(word.absolute() if isinstance(word, Path) else word) for word in command]
    arguments += ["--host", "127.0.0.1", "--port", str(port)]
    # ik_llama.cpp writes a log where it runs.
    process = subprocess.Popen(
        arguments, cwd=tempfile.gettempdir(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        fresh = httpx.Limits(max_keepalive_connections=0)  # a peer may close a connection just as it is used again
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, limits=fresh, trust_env=False) as client:
            client.pid = process.pid  # for those who measure its memory
            while not _healthy(client):
                if process.poll() is not None:
                    raise RuntimeError(f"This did not start: {' '.join(arguments)}")
                time.sleep(0.1)
            yield client
    finally:
        process.terminate()
        process.wait()


def _healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
