"""Tokens a second through HTTP, beside llama-server and ik_llama.cpp, each at its best settings for each workload.

The peers' lookup settings are first screened on other prompts. Those that lead go on to the race, where the best of
them counts. Every prompt goes to all the servers in a shuffled order, and none of them meets it twice.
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

from benchmarks.harness.grids import IK_LONG_DRAFTS, LADDERS, with_draft_model
from benchmarks.harness.prompts import examples_for
from benchmarks.harness.servers import (
    GREEDY,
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
from benchmarks.inputs.learning import learned_heads
from benchmarks.speed.standings import PLAIN, WITH_HEAD, WORKLOADS, Row, ranked, results_table
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.models.tokenizer import Tokenizer

FEWEST_TOKENS = 8  # a shorter answer's speed says nothing
LONGEST_PROMPT = 700
KEPT_FOR_SCREENING = 4  # the last prompts of each source

Entrant = tuple[str, str]  # a program, and its flags


def sampling_of(args: argparse.Namespace) -> dict:
    """With a temperature, the rest is SmolLM3's advice, and the top-k that transformers then applies."""
    if not args.temperature:
        return GREEDY
    return {"temperature": args.temperature, "top_p": 0.95, "top_k": 50, "min_p": 0, "seed": 1}


def ask_all(
    servers: dict[Entrant, httpx.Client], tokenizer: Tokenizer, prompt: list[int], limit: int, sampling: dict
) -> Row | None:
    """Return None if any answer is too short to time."""
    row = {}
    for program, flags in random.sample(list(servers), len(servers)):
        time.sleep(SETTLE_S)
        answer = complete(servers[program, flags], prompt, limit, sampling)
        # Servers differ on whether the end token counts, so the text of an answer that ended is counted here.
        tokens = limit if answer.tokens == limit else len(tokenizer.encode(answer.text))
        if tokens < min(FEWEST_TOKENS, limit) or not answer.decode_s:
            return None
        print(f"{program} {flags}: {answer.text!r:.200}", file=sys.stderr)  # to see that each makes sense
        speed = (tokens - 1) / answer.decode_s
        figures = [round(speed, 2), round(answer.prefill_s, 4), zlib.crc32(answer.text.encode()), tokens]
        row[f"{program}|{flags}"] = figures
    return row


def race(
    args: argparse.Namespace, entrants: list[Entrant], prompts: list[list[int]], count: int, limit: int
) -> list[Row]:
    """Answers end where the model ends them. Forbidding that would make it repeat itself, which flatters lookup."""
    tokenizer = open_tokenizer(args.model)
    rows = []
    with ExitStack() as stack:
        servers = {entrant: stack.enter_context(serving(server_command(args, *entrant))) for entrant in entrants}
        for server in servers.values():
            complete(server, tokenizer.encode("One, two, three,"), 4)
        for prompt in prompts:
            if row := ask_all(servers, tokenizer, prompt, limit, sampling_of(args)):
                rows.append(row)
            if len(rows) == count:
                return rows
    sys.exit(f"Only {len(rows)} of {len(prompts)} prompts got answers that can be timed, and {count} are needed.")


def screen(args: argparse.Namespace, prompts: list[list[int]]) -> dict[str, list[str]]:
    """Rank each peer's settings. While its best is the top rung tried, that is raced against the next."""

    def short_race(entrants: list[Entrant]) -> list[Row]:
        return race(args, entrants, prompts, args.screening_prompts, args.screening_tokens)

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


def entrants_for(args: argparse.Namespace, source: str, ranking: dict[str, list[str]], head: Path) -> list[Entrant]:
    """ik_llama.cpp's best lookup meets its second best and a long one on edits, and its plain decoding on chat."""
    lookups = [flags for flags in ranking[IK] if flags]
    for_edits = list(dict.fromkeys([*lookups[:2], IK_LONG_DRAFTS]))
    ik_settings = for_edits if source == "code_edit" else [lookups[0], ""]
    entrants = [(OURS, "--no-head"), (WITH_HEAD, f"-md {head.absolute()}"), (PLAIN, "--no-draft --no-head")]
    entrants += [(IK, flags) for flags in ([""] if args.ik_plain else ik_settings)]
    entrants.append((LLAMA_SERVER, ranking[LLAMA_SERVER][0]))
    if args.draft_model and source == "chat":
        entrants += [(peer, with_draft_model(peer, args.draft_model.absolute())) for peer in PEERS]
    return entrants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_race_options(parser)
    parser.add_argument("results", type=Path, help="a JSON file; the workloads that it has already are not run again")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--screening", type=Path, required=True, help="the screening's results; made if missing")
    parser.add_argument("--screening-prompts", type=int, default=2)
    parser.add_argument("--screening-tokens", type=int, default=48)
    parser.add_argument("--prompts", type=int, default=5, help="for each workload; 0 only screens")
    parser.add_argument("--tokens", type=int, default=192, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument(
        "--minutes", type=float, nargs="+", default=[20], help="of learning, in all; the last head races"
    )
    parser.add_argument("--draft-model", type=Path, help="a small model that the peers may draft chat with")
    parser.add_argument("--ik-plain", action="store_true", help="for a model on which its text is nonsense")
    args = parser.parse_args()
    template = ChatTemplate(open_tokenizer(args.model))
    sources = {WORKLOADS[name].source for name in args.workloads}
    examples = {
        source: [each for each in examples_for(args.data, source, template) if len(each.prompt) <= LONGEST_PROMPT]
        for source in sources
    }
    if not args.screening.exists():
        kept = {source: [each.prompt for each in examples[source][-KEPT_FOR_SCREENING:]] for source in sources}
        args.screening.write_text(json.dumps({source: screen(args, prompts) for source, prompts in kept.items()}))
    if not args.prompts:
        return
    rankings = json.loads(args.screening.read_text())
    head = learned_heads(args.model, args.results.parent, args.minutes)[args.minutes[-1]]
    results = json.loads(args.results.read_text()) if args.results.exists() else {"workloads": {}}
    results |= {"model": args.model.stem, "machine": machine(), "temperature": args.temperature}
    for name in args.workloads:
        if name in results["workloads"]:
            continue
        _, source, lengths = WORKLOADS[name]
        prompts = [each.prompt for each in examples[source][:-KEPT_FOR_SCREENING] if each.answer_tokens in lengths]
        entrants = entrants_for(args, source, rankings[source], head)
        results["workloads"][name] = race(args, entrants, prompts, args.prompts, args.tokens)
        args.results.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    print_table(f"On {results['machine']}, at temperature {args.temperature:g}:", *results_table(results))


if __name__ == "__main__":
    main()
