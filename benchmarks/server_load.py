"""The server's throughput on mixed traffic, beside its own plain decoding, llama-server and the library."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from clock import prompts_for
from contenders import N_CTX, llama_server, serving
from peer_grid import add_peer_setting, chosen_settings
from processes import ECHODRAFT
from tables import print_table, spread
from turns import Served, take_turns

import echodraft
from echodraft import defaults
from echodraft.backends.opening import Setup
from echodraft.chat.templates import ChatTemplate
from echodraft.models.finding import find_gguf
from echodraft.runtime import Runtime

LONGEST_PROMPT = 250  # tokens; with long prompts, this would measure how fast they are read
TURN_S = 1.0  # our server times its passes, so a pause must fall in few of them
STREAMED_PROMPTS = 24


def send_all(client: httpx.Client, prompts: list[list[int]], clients: int, tokens: int) -> int:
    def complete(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
        return client.post("/v1/completions", json=body).raise_for_status().json()["usage"]["completion_tokens"]

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(complete, prompts))


def streamed_share(model: Path, prompts: list[list[int]], tokens: int) -> list[float]:
    """One streaming client's speed over the library's, from sending the prompt to the last token."""
    with serving([*ECHODRAFT, "serve", "-m", model]) as client, echodraft.load(model) as engine:

        def over_http(prompt: list[int]) -> None:
            client.post(
                "/v1/completions", json={"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
            )

        shares = []
        for index, prompt in enumerate(prompts):
            times = {}
            for way in (over_http, lambda prompt: engine.generate(prompt, tokens))[:: 1 if index % 2 else -1]:
                started = time.perf_counter()
                way(prompt)
                times[way is over_http] = time.perf_counter() - started
            shares.append(times[False] / times[True])
        return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with traces/WORKLOAD.jsonl")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--clients", type=int, nargs="+", default=(1, 2, 4, 8))
    parser.add_argument("--requests", type=int, default=3, help="that each client sends in a round, one after another")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    add_peer_setting(parser)
    args = parser.parse_args()
    model = find_gguf(defaults.MODEL)
    with closing(Runtime.open(Setup(model, n_ctx=N_CTX))) as runtime:
        settings, template = chosen_settings(args, runtime), ChatTemplate(runtime.tokenizer)
    edits, rewrites, chats = (prompts_for(args.data, name, None, template) for name in ("code_edit", "rewrite", "chat"))
    copying = [prompt for prompt in edits + rewrites if len(prompt) <= LONGEST_PROMPT]
    chats = [prompt for prompt in chats if len(prompt) <= LONGEST_PROMPT]
    random.Random(0).shuffle(copying)
    mixed = [prompt for pair in zip(copying, chats, strict=False) for prompt in pair]
    if len(mixed) < args.rounds * (max(args.clients) * args.requests + 1):
        parser.error(f"{len(mixed)} short prompts are too few for so many rounds and requests.")

    rows = []
    for clients in args.clients:
        serve = [*ECHODRAFT, "serve", "-m", model, "-np", clients, "-c", 1024]
        commands = {"drafted": serve, "plain": [*serve, "--no-draft"]}
        for mode in ("ngram-simple", "ngram-mod"):
            slots = ("-np", clients, "-c", 1024 * clients, "--kv-unified")
            commands[mode] = llama_server(args.llama_server, model, settings, mode, *slots)
        speeds = {name: [] for name in commands}
        with ExitStack() as stack:  # new servers, so that none has seen these prompts
            # Costs measured between pauses must not be remembered for other runs.
            forgetful = {"ECHODRAFT_CACHE": stack.enter_context(TemporaryDirectory())}
            servers = {name: stack.enter_context(serving(command, forgetful)) for name, command in commands.items()}
            count = clients * args.requests + clients * args.requests % 2  # as many of each kind
            for turn in range(args.rounds):
                load = partial(send_all, prompts=mixed[turn * count :][:count], clients=clients, tokens=args.tokens)
                served = {
                    name: Served(server.pid, partial(load, server), TURN_S, TURN_S) for name, server in servers.items()
                }
                take_turns(map(Served.turns, served.values()))
                for name, each in served.items():
                    speeds[name].append(each.result / each.seconds)
        own = speeds.pop("drafted")
        ratios = (spread(a / b for a, b in zip(own, other, strict=True)) for other in speeds.values())
        rows.append([clients, spread(own, 1), *ratios])
    print_table("Throughput, prompts included", ["Clients", "tokens/s", *(f"Over {name}" for name in speeds)], rows)
    shares = streamed_share(model, mixed[:STREAMED_PROMPTS], args.tokens)
    print(f"\nOne streaming client over the library: {spread(shares, 3)}")


if __name__ == "__main__":
    main()
