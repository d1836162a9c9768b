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
from pathlib import Path

from benchmarks.harness.grids import DRAFT_MODEL, LOOKUP, Ladder
from benchmarks.harness.prompts import prompts_for
from benchmarks.harness.servers import (
    IK,
    LLAMA_SERVER,
    PEERS,
    SETTLE_S,
    Entrant,
    add_programs,
    command,
    complete,
    serving,
)
from benchmarks.harness.tables import machine, print_table
from benchmarks.speed.standings import LOOKUP_ALONE, OURS, PLAIN, STOCK, Row, ranked, results_table
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate

WORKLOADS = ("code_edit", "rewrite", "chat")
STOCK_TOKENS = 16  # it is slow, and its speed does not depend on the text
FEWEST_SCREENED = 8  # tokens; a shorter answer's speed says nothing


def race(
    args: argparse.Namespace, field: list[Entrant], prompts: list[list[int]], count: int, fewest: int, limit: int
) -> list[Row]:
    """Return each entrant's result on the first `count` prompts to which all give at least `fewest` tokens.

    Other prompts are passed over. Forbidding the end token would make the model repeat itself, which flatters lookup.
    """
    tokenizer, rows = open_tokenizer(args.model), []
    with ExitStack() as stack:
        servers = {entrant: stack.enter_context(serving(command(args, *entrant))) for entrant in field}
        for server in servers.values():
            complete(server, tokenizer.encode("One, two, three,"), 4)
        for prompt in prompts:
            row = {}
            for entrant in random.sample(field, len(field)):
                time.sleep(SETTLE_S)
                result = complete(servers[entrant], prompt, most := STOCK_TOKENS if entrant[0] == STOCK else limit)
                # Servers differ on whether the end token counts, so the text of an answer that ended is counted here.
                tokens = most if result["tokens"] == most else len(tokenizer.encode(result["text"]))
                if tokens < min(fewest, most):
                    break
                speed, text = (tokens - 1) / result["decode_s"], zlib.crc32(result["text"].encode())
                row["|".join(entrant)] = [round(speed, 2), round(result["read_s"], 4), text]
            else:
                rows.append(row)
            if len(rows) == count:
                return rows
    sys.exit(f"Only {len(rows)} of {len(prompts)} prompts got answers of {fewest} tokens, and {count} are needed.")


def screen(args: argparse.Namespace, ladders: list[Ladder], prompts: list[list[int]]) -> dict[str, list[str]]:
    """Rank each peer's settings. While its best is the top rung tried, that is raced against the next."""

    def raced(field: list[Entrant]) -> list[Row]:
        return race(args, field, prompts, args.screening_prompts, FEWEST_SCREENED, args.screening_tokens)

    rows = raced([(each.program, flags) for each in ladders for flags in each.rungs[: each.first]])
    ranking = {peer: [name.partition("|")[2] for name in ranked(rows, peer)] for peer in PEERS}
    for peer, rungs, first in ladders:
        for top, higher in zip(rungs[first - 1 :], rungs[first:], strict=False):
            if ranking[peer][0] == top:
                winner = ranked(raced([(peer, top), (peer, higher)]), peer)[0]
                ranking[peer].insert(0 if winner == f"{peer}|{higher}" else 1, higher)
    return ranking


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs(parser)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--draft-model", type=Path, help="race with this small model, in place of the peers' lookup")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--screening", type=Path, required=True, help="the screening's results; made if missing")
    parser.add_argument("--screening-prompts", type=int, default=2)
    parser.add_argument("--screening-tokens", type=int, default=48)
    parser.add_argument("--finalists", type=int, default=2, help="of ik_llama.cpp's settings; llama-server has one")
    parser.add_argument("--prompts", type=int, default=20, help="for each workload; 0 only screens")
    parser.add_argument("--longest-prompt", type=int, default=500)
    parser.add_argument("--fewest-tokens", type=int, default=160, help="a prompt with a shorter answer is passed over")
    # A peer that drafts may end a draft's length before the limit.
    parser.add_argument("--tokens", type=int, default=192, help="the most in an answer")
    args = parser.parse_args()
    template, kept = ChatTemplate(open_tokenizer(args.model)), args.screening_prompts + 2
    prompts = {
        name: [prompt for prompt in prompts_for(args.data, name, None, template) if len(prompt) <= args.longest_prompt]
        for name in args.workloads
    }
    if not args.screening.exists():
        ladders = DRAFT_MODEL if args.draft_model else LOOKUP
        args.screening.write_text(json.dumps({name: screen(args, ladders, prompts[name][-kept:]) for name in prompts}))
    if not args.prompts:
        return
    ours = [(OURS, "-md DRAFT"), (LOOKUP_ALONE, "")] if args.draft_model else [(OURS, "")]
    ours += [(PLAIN, "--no-draft")] + [(STOCK, "--no-draft --kernels stock")] * (not args.draft_model)
    results = {"model": args.model.stem, "machine": machine(), "tokens": args.tokens, "workloads": {}}
    for name in args.workloads:
        ranking = json.loads(args.screening.read_text())[name]
        peers = [*((IK, flags) for flags in ranking[IK][: args.finalists]), (LLAMA_SERVER, ranking[LLAMA_SERVER][0])]
        unseen = prompts[name][:-kept]
        results["workloads"][name] = race(args, ours + peers, unseen, args.prompts, args.fewest_tokens, args.tokens)
        args.results.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    print_table(f"On {results['machine']}:", *results_table(results))


if __name__ == "__main__":
    main()
