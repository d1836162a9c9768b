"""The server's throughput with several clients, beside its own plain decoding, llama-server and ik_llama.cpp."""

import argparse
import os
import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import httpx
from grids import simple
from prompts import prompts_for
from servers import IK, LLAMA_SERVER, SETTLE_S, Entrant, add_programs, command, serving
from tables import print_table, spread

from echodraft.chat.templates import ChatTemplate
from echodraft.models.tokenizers import open_tokenizer

LONGEST_PROMPT = 250  # tokens; with long prompts, this would measure how fast they are read
TURN_S = 0.7  # our server times its passes, so a pause must fall in few of them
# Each peer plain, and with the short drafts that suit a full batch. The best counts.
ENTRANTS = [
    ("echodraft", ""),
    ("echodraft", "--no-draft"),
    (IK, ""),  # it refuses to draft with more than one slot
    *((LLAMA_SERVER, f"{flags} --kv-unified") for flags in ("", simple(4, 7))),
]


def send_all(client: httpx.Client, prompts: list[list[int]], clients: int, tokens: int) -> int:
    def complete(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
        return client.post("/v1/completions", json=body).raise_for_status().json()["usage"]["completion_tokens"]

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(complete, prompts))


def in_turns(servers: dict[Entrant, httpx.Client], load: Callable[[httpx.Client], int]) -> dict[Entrant, float]:
    """Run each server for a moment while the others are stopped, so that all meet the same noise."""
    seconds, work = dict.fromkeys(servers, 0.0), {}
    with ThreadPoolExecutor(len(servers)) as pool, ExitStack() as resuming:
        for entrant, server in servers.items():
            resuming.callback(os.kill, server.pid, signal.SIGCONT)
            os.kill(server.pid, signal.SIGSTOP)
            work[entrant] = pool.submit(load, server)
        time.sleep(SETTLE_S)
        while unfinished := [entrant for entrant, future in work.items() if not future.done()]:
            for entrant in random.sample(unfinished, len(unfinished)):
                started = time.perf_counter()
                os.kill(servers[entrant].pid, signal.SIGCONT)
                wait([work[entrant]], TURN_S)
                os.kill(servers[entrant].pid, signal.SIGSTOP)
                seconds[entrant] += time.perf_counter() - started
    return {entrant: future.result() / seconds[entrant] for entrant, future in work.items()}


def measure(args: argparse.Namespace, clients: int, prompts: list[list[int]]) -> list[object]:
    speeds = {entrant: [] for entrant in ENTRANTS}
    with ExitStack() as stack:  # new servers, so that none has seen these prompts
        servers = {each: stack.enter_context(serving(command(args, *each, clients, 512))) for each in ENTRANTS}
        for server in servers.values():
            send_all(server, [[100, 101, 102]], 1, 2)
        count = clients * args.requests
        for turn in range(args.rounds):
            load = partial(send_all, prompts=prompts[turn * count :][:count], clients=clients, tokens=args.tokens)
            for entrant, speed in in_turns(servers, load).items():
                speeds[entrant].append(speed)
    own, plain, *_ = speeds.values()
    rival = max(ENTRANTS[2:], key=lambda entrant: geometric_mean(speeds[entrant]))
    ratios = (spread(a / b for a, b in zip(own, other, strict=True)) for other in (plain, speeds[rival]))
    return [clients, spread(own, 1), *ratios, " ".join(rival)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs(parser)
    parser.add_argument("--clients", type=int, nargs="+", default=(4, 8))
    parser.add_argument("--requests", type=int, default=2, help="that each client sends in a round, one after another")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    template = ChatTemplate(open_tokenizer(args.model))
    edits, rewrites, chats = (prompts_for(args.data, name, None, template) for name in ("code_edit", "rewrite", "chat"))
    copying = [prompt for prompt in edits + rewrites if len(prompt) <= LONGEST_PROMPT]
    chats = [prompt for prompt in chats if len(prompt) <= LONGEST_PROMPT]
    random.Random(0).shuffle(copying)
    mixed = [prompt for pair in zip(copying, chats, strict=False) for prompt in pair]
    if len(mixed) < args.rounds * max(args.clients) * args.requests:
        parser.error(f"{len(mixed)} short prompts are too few for so many rounds and requests.")
    header = ["Clients", "Tokens a second", "Over our plain", "Over the best peer", "Which was"]
    with TemporaryDirectory() as os.environ["ECHODRAFT_CACHE"]:  # costs that span a pause must not be remembered
        print_table(args.model.stem, header, (measure(args, clients, mixed) for clients in args.clients))


if __name__ == "__main__":
    main()
