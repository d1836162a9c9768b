"""Tokens a second on a stand-in with a draft head: over HTTP beside the peers.

Each peer's settings first answer one short prompt of each kind. The best for each kind then races echodraft on others,
taking turns. No server is asked twice for the same stretch of the stand-in's text, and every answer is checked.
"""

import argparse
import json
import random
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import median

import httpx

from benchmarks.harness.grids import ik_suffix
from benchmarks.harness.questions import AFTER_SCREENING, KINDS, N_CTX, ask, questions
from benchmarks.harness.servers import IK, LLAMA_SERVER, OURS, complete, server_command, serving
from benchmarks.harness.tables import machine, print_table, ratios, spread
from random_models import standin

COLUMNS = (*KINDS, "Prefill")
OVER_BEST_PEER = "**Over it**"
NOT_REPACKED = f"{IK}, plain, not repacked"
# With -mtprot its head reads a smaller output matrix. iq4_ks is no faster than q4_0, and takes minutes at each start.
IK_MTP = "--spec-type mtp:n_max={},p_min=0.0 -mtprot q4_0"
NGRAM = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
# The peers' settings, and the kinds of text on which each can differ from the ones before it.
SETTINGS = {
    f"{IK}, plain": ("", "Fresh"),
    f"{IK}, lookup 7": (ik_suffix(7, 3), "Mixed Edit"),
    f"{IK}, lookup 15": (ik_suffix(15, 3), "Edit"),
    f"{IK}, MTP 1": (IK_MTP.format(1), "Fresh"),
    f"{IK}, MTP 3": (IK_MTP.format(3), "Fresh Mixed"),
    f"{IK}, both": (f"{ik_suffix(7, 3)} {IK_MTP.format(3)}", "Mixed Edit"),
    f"{LLAMA_SERVER}, plain": ("", "Fresh"),
    f"{LLAMA_SERVER}, lookup 7": (f"--spec-type ngram-simple {NGRAM}", "Mixed Edit"),
    f"{LLAMA_SERVER}, MTP 3": ("--spec-type draft-mtp --spec-draft-n-max 3", "Fresh"),
    f"{LLAMA_SERVER}, both": (f"--spec-type ngram-simple,draft-mtp --spec-draft-n-max 3 {NGRAM}", "Mixed Edit"),
}

Speeds = dict[str, list[float]]  # by contender, one for each prompt


def start(args: argparse.Namespace, contender: str, stack: ExitStack) -> httpx.Client:
    program = contender.partition(",")[0]
    flags = SETTINGS[contender][0] if contender in SETTINGS else ""
    command = server_command(args, program, flags, n_ctx=N_CTX)
    if contender == NOT_REPACKED:
        command.remove("-rtr")
    server = stack.enter_context(serving(command))
    complete(server, [5, 6, standin.chain()[-9]], 3)  # a warm-up
    return server


def screen(args: argparse.Namespace) -> dict[str, str]:
    """Return the fastest of the peers' settings for each kind of text."""
    speeds = {kind: {} for kind in KINDS}
    for contender, (_, kinds) in SETTINGS.items():
        with ExitStack() as stack:
            server = start(args, contender, stack)
            for kind in kinds.split():
                question = next(questions(kind, args.screening_tokens, 0))
                speeds[kind][contender] = ask(server, question).decode
    return {kind: max(by_contender, key=by_contender.get) for kind, by_contender in speeds.items()}


def race(args: argparse.Namespace, best_peers: dict[str, str]) -> dict:
    decode: dict[str, Speeds] = {}
    with ExitStack() as stack:
        ours = start(args, OURS, stack)
        for kind, peer in best_peers.items():
            decode[kind] = {OURS: [], peer: []}
            with ExitStack() as peer_stack:  # one peer at a time, since each holds its own copy of the weights
                servers = {OURS: ours, peer: start(args, peer, peer_stack)}
                for question in islice(questions(kind, args.tokens, AFTER_SCREENING), args.prompts):
                    for name in random.sample(list(servers), len(servers)):
                        decode[kind][name].append(ask(servers[name], question).decode)
        status = Path(f"/proc/{ours.pid}/status").read_text()
    peak_kibibytes = int(status.partition("VmHWM:")[2].split()[0])
    return {"decode": decode, "peak_bytes": 1024 * peak_kibibytes}


def prefill(args: argparse.Namespace) -> Speeds:
    """Drafting only slows a peer's prefill, so these are plain. llama-server's is far slower than these two."""
    peers = [f"{IK}, plain", NOT_REPACKED]
    speeds: Speeds = {name: [] for name in (OURS, *peers)}
    with ExitStack() as stack:
        servers = {name: start(args, name, stack) for name in speeds}
        for seed in range(args.prompts):
            prompt = random.Random(seed).choices(range(10_000, 40_000), k=args.prefill_tokens - 1)
            prompt.append(standin.chain()[-20])
            for name in random.sample(list(servers), len(servers)):
                speeds[name].append(len(prompt) / complete(servers[name], prompt, 1).prefill_s)
    best_peer = max(peers, key=lambda name: median(speeds[name]))
    return {OURS: speeds[OURS], best_peer: speeds[best_peer]}


def race_rows(results: dict) -> dict[str, list[str]]:
    rows = defaultdict(list)
    for speeds in (*results["race"]["decode"].values(), results["prefill"]):
        (peer,) = speeds.keys() - {OURS}
        rows["echodraft, tokens/s"].append(spread(speeds[OURS], 1))
        rows["The best peer, tokens/s"].append(spread(speeds[peer], 1))
        rows["Which was"].append(peer)
        rows[OVER_BEST_PEER].append(ratios(speeds[OURS], speeds[peer]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a stand-in that inputs/models.py wrote")
    parser.add_argument("results", type=Path, help="a JSON file; the parts that it has already are not run again")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=3, help="of each kind")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--screening-tokens", type=int, default=32)
    parser.add_argument("--prefill-tokens", type=int, default=128)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    results |= {"model": args.model.stem, "file_bytes": args.model.stat().st_size, "machine": machine()}
    parts = {
        "screening": screen,
        "race": lambda args: race(args, results["screening"]),
        "prefill": prefill,
    }
    for name, measure in parts.items():
        if name not in results:
            results[name] = measure(args)
            args.results.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    rows = [[title, *cells] for title, cells in race_rows(results).items()]
    print_table(f"On {results['machine']}:", [results["model"], *COLUMNS], rows)
    print(f"\nOur peak memory was {results['race']['peak_bytes'] / results['file_bytes']:.2f} times the file's size.")


if __name__ == "__main__":
    main()
