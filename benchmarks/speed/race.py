"""Tokens a second through HTTP, beside llama-server and ik_llama.cpp, each at its best settings for each workload.

The peers' settings are first screened on other prompts. Those that lead go on to the race, where the best of them
counts. Every prompt goes to all the servers in a shuffled order, and none of them meets it twice.
"""

import argparse
import json
import random
import sys
import time
import zlib
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import httpx

from benchmarks.harness.grids import LADDERS
from benchmarks.harness.prompts import prompts_for
from benchmarks.harness.servers import (
    IK,
    LLAMA_SERVER,
    OURS,
    PEERS,
    SETTLE_S,
    add_race_options,
    complete,
    server_command,
    serving,
)
from benchmarks.harness.tables import machine, print_table
from benchmarks.speed.standings import PLAIN, STOCK, Row, ranked, results_table
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.models.tokenizer import Tokenizer

WORKLOADS = ("code_edit", "rewrite", "chat")
STOCK_TOKENS = 16  # it is slow, and its speed does not depend on the text
FEWEST_SCREENED = 8  # tokens; a shorter answer's speed says nothing

Entrant = tuple[str, str]  # a program, and its flags
OUR_ENTRANTS = [(OURS, ""), (PLAIN, "--no-draft"), (STOCK, "--no-draft --kernels stock")]


def ask_all(
    servers: dict[Entrant, httpx.Client], tokenizer: Tokenizer, prompt: list[int], fewest: int, most: int
) -> Row | None:
    """Return None if any answer has fewer than `fewest` tokens."""
    row = {}
    for program, flags in random.sample(list(servers), len(servers)):
        limit = STOCK_TOKENS if program == STOCK else most
        time.sleep(SETTLE_S)
        answer = complete(servers[program, flags], prompt, limit)
        # Servers differ on whether the end token counts, so the text of an answer that ended is counted here.
        tokens = limit if answer.tokens == limit else len(tokenizer.encode(answer.text))
        if tokens < min(fewest, limit):
            return None
        speed = (tokens - 1) / answer.decode_s
        row[f"{program}|{flags}"] = [round(speed, 2), round(answer.prefill_s, 4), zlib.crc32(answer.text.encode())]
    return row


def race(
    args: argparse.Namespace, entrants: list[Entrant], prompts: list[list[int]], count: int, fewest: int, most: int
) -> list[Row]:
    """Return each entrant's result on the first `count` prompts to which all give at least `fewest` tokens.

    Other prompts are skipped. Forbidding the end token would make the model repeat itself, which flatters lookup.
    """
    tokenizer = open_tokenizer(args.model)
    rows = []
    with ExitStack() as stack:
        servers = {entrant: stack.enter_context(serving(server_command(args, *entrant))) for entrant in entrants}
        for server in servers.values():
            complete(server, tokenizer.encode("One, two, three,"), 4)
        for prompt in prompts:
            if row := ask_all(servers, tokenizer, prompt, fewest, most):
                rows.append(row)
            if len(rows) == count:
                return rows
    sys.exit(f"Only {len(rows)} of {len(prompts)} prompts got answers of {fewest} tokens, and {count} are needed.")


def screen(args: argparse.Namespace, prompts: list[list[int]]) -> dict[str, list[str]]:
    """Rank each peer's settings. While its best is the top rung tried, that is raced against the next."""

    def short_race(entrants: list[Entrant]) -> list[Row]:
        return race(args, entrants, prompts, args.screening_prompts, FEWEST_SCREENED, args.screening_tokens)

    entrants = []
    for peer, rungs, always_tried in LADDERS:
        entrants += [(peer, flags) for flags in rungs[:always_tried]]
    rows = short_race(entrants)
    ranking = {peer: [name.partition("|")[2] for name in ranked(rows, peer)] for peer in PEERS}
    for peer, rungs, always_tried in LADDERS:
        for top, higher in pairwise(rungs[always_tried - 1 :]):
            if ranking[peer][0] == top:
                winner = ranked(short_race([(peer, top), (peer, higher)]), peer)[0]
                place = 0 if winner == f"{peer}|{higher}" else 1
                ranking[peer].insert(place, higher)
    return ranking


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_race_options(parser)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--screening", type=Path, required=True, help="the screening's results; made if missing")
    parser.add_argument("--screening-prompts", type=int, default=2)
    parser.add_argument("--screening-tokens", type=int, default=48)
    parser.add_argument("--finalists", type=int, default=2, help="of ik_llama.cpp's settings; llama-server has one")
    parser.add_argument("--prompts", type=int, default=20, help="for each workload; 0 only screens")
    parser.add_argument("--longest-prompt", type=int, default=500)
    parser.add_argument("--fewest-tokens", type=int, default=160, help="a prompt with a shorter answer is skipped")
    # A peer that drafts may end a draft's length before the limit.
    parser.add_argument("--tokens", type=int, default=192, help="the most in an answer")
    args = parser.parse_args()
    template = ChatTemplate(open_tokenizer(args.model))
    held_out = args.screening_prompts + 2  # two more, in case answers are too short
    screening_prompts = {}
    race_prompts = {}
    for name in args.workloads:
        prompts = [prompt for prompt in prompts_for(args.data, name, template) if len(prompt) <= args.longest_prompt]
        screening_prompts[name] = prompts[-held_out:]
        race_prompts[name] = prompts[:-held_out]
    if not args.screening.exists():
        rankings = {name: screen(args, prompts) for name, prompts in screening_prompts.items()}
        args.screening.write_text(json.dumps(rankings))
    if not args.prompts:
        return
    rankings = json.loads(args.screening.read_text())
    results = {"model": args.model.stem, "machine": machine(), "tokens": args.tokens, "workloads": {}}
    for name, prompts in race_prompts.items():
        entrants = OUR_ENTRANTS + [(IK, flags) for flags in rankings[name][IK][: args.finalists]]
        entrants.append((LLAMA_SERVER, rankings[name][LLAMA_SERVER][0]))
        results["workloads"][name] = race(args, entrants, prompts, args.prompts, args.fewest_tokens, args.tokens)
        args.results.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    print_table(f"On {results['machine']}:", *results_table(results))


if __name__ == "__main__":
    main()
