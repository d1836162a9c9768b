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

import httpx

from benchmarks.harness.processes import ECHODRAFT
from echodraft.util.machine import default_threads

SETTLE_S = 0.1  # for the last server's threads to stop spinning
IK, LLAMA_SERVER = PEERS = ("ik_llama.cpp", "llama-server")
IK_FLAGS = ("-rtr", "-mqkv", "-muge", "-thp")  # repacking gains it a fifth, and the others a few percent

Entrant = tuple[str, str]  # a program, and its flags


def add_programs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that prepare_data.py made")
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, required=True)


def command(args: argparse.Namespace, program: str, flags: str, slots: int = 1, n_ctx: int = 2048) -> list[object]:
    """Saving conversations would only slow a server that never meets one again, so it is off unless `flags` ask."""
    given = [args.draft_model if flag == "DRAFT" else flag for flag in flags.split()]
    start = {IK: [args.ik, *IK_FLAGS], LLAMA_SERVER: [args.llama_server]}.get(program, [*ECHODRAFT, "serve"])
    cells = n_ctx * (slots if program in PEERS else 1)
    return [*start, "-m", args.model, "-t", default_threads(), "-np", slots, "-c", cells, "--cache-ram", 0, *given]


def complete(server: httpx.Client, prompt: list[int], limit: int) -> dict:
    """Time one streamed greedy answer."""
    request = {"prompt": prompt, "max_tokens": limit, "temperature": 0, "top_k": 1, "stream": True}
    arrivals, text, tokens, started = [], "", 0, time.perf_counter()
    with server.stream("POST", "/v1/completions", json=request | {"stream_options": {"include_usage": True}}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                if piece := "".join(choice["text"] for choice in chunk.get("choices", [])):
                    arrivals.append(time.perf_counter())
                    text += piece
    arrivals = arrivals or [time.perf_counter()]
    return {"read_s": arrivals[0] - started, "decode_s": arrivals[-1] - arrivals[0], "text": text, "tokens": tokens}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command: Sequence[object]) -> Iterator[httpx.Client]:
    """Start a server on loopback, and yield a client once it is healthy."""
    port = free_port()
    arguments = [
        *(str(each.absolute() if isinstance(each, Path) else each) for each in command),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    # ik_llama.cpp writes a log where it runs.
    process = subprocess.Popen(
        arguments, cwd=tempfile.gettempdir(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        fresh = httpx.Limits(max_keepalive_connections=0)  # a peer may close a connection just as it is used again
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, limits=fresh, trust_env=False) as client:
            client.pid = process.pid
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
