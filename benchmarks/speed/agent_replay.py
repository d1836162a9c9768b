"""Replay two agents' trajectories, interleaved and with side requests, on one slot with each server's prompt cache on.

Each turn goes to all the servers in a shuffled order. They write the same number of tokens, and the next turn holds the
recorded answer, as it would if a larger model had written it.
"""

import argparse
import json
import random
import time
from collections import Counter
from contextlib import ExitStack
from itertools import zip_longest

from benchmarks.harness.grids import simple, suffix
from benchmarks.harness.servers import IK, LLAMA_SERVER, SETTLE_S, add_programs, command, serving
from benchmarks.harness.tables import print_table
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate

TITLE_TOKENS = 8
CACHE = "--cache-ram 2048"


def requests_of(args: argparse.Namespace) -> list[tuple[list[int], int]]:
    """Take the two trajectories whose last prompts are shortest, as far as they fit the context."""
    tokenizer = open_tokenizer(args.model)
    template, trajectories = ChatTemplate(tokenizer), {}
    for row in map(json.loads, (args.data / "traces/agent.jsonl").read_text("utf-8").splitlines()):
        trajectories.setdefault(row["id"].rpartition("/")[0], []).append(row)
    chosen = sorted(trajectories.values(), key=lambda rows: len(json.dumps(rows[-1]["messages"])))[:2]
    requests, turns = [], 0
    for row in (row for pair in zip_longest(*chosen) for row in pair if row):
        prompt, answer = template.encode(row["messages"]), len(tokenizer.encode(row["output"]))
        if len(prompt) + args.tokens < args.context:
            requests.append((prompt, min(answer, args.tokens)))
            if (turns := turns + 1) % 3 == 0:
                asking = f"Write a short title for this step:\n{row['output'][:300]}"
                requests.append((template.encode([{"role": "user", "content": asking}]), TITLE_TOKENS))
    print(f"{turns} of {sum(map(len, chosen))} turns fit, with {len(requests) - turns} side requests between them.")
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs(parser)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=48, help="the most that an answer has")
    parser.add_argument("--ik-flags", default=suffix(7, 3))
    parser.add_argument("--llama-server-flags", default=simple(4, 7))
    args = parser.parse_args()
    field = {"echodraft": "", IK: args.ik_flags, LLAMA_SERVER: args.llama_server_flags}
    requests, totals = requests_of(args), {name: Counter() for name in field}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serving(command(args, name, f"{flags} {CACHE}", n_ctx=args.context)))
            for name, flags in field.items()
        }
        for prompt, limit in requests:
            body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "top_k": 1, "ignore_eos": True}
            for name in random.sample(list(field), len(field)):
                time.sleep(SETTLE_S)
                started = time.perf_counter()
                timings = servers[name].post("/completion", json=body).raise_for_status().json()["timings"]
                totals[name].update(wall=time.perf_counter() - started, read=timings["prompt_n"])
                totals[name].update(reading=timings["prompt_ms"] / 1000)
    ours = totals["echodraft"]["wall"]
    rows = (
        [name, f"{each['wall']:.1f}", f"{each['reading']:.1f}", f"{each['read']:,}", f"{ours / each['wall']:.2f}"]
        for name, each in totals.items()
    )
    title = f"{args.model.stem}, {sum(len(prompt) for prompt, _ in requests):,} tokens of prompts"
    print_table(title, ["", "Seconds", "Of which reading", "Prompt tokens read", "Our time over it"], rows)


if __name__ == "__main__":
    main()
