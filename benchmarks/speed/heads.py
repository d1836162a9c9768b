"""Tokens a second on a stand-in with a draft head: over HTTP beside the peers, and with each of our drafters alone.

Each peer's settings first answer one short prompt of each kind. The best for each kind then races echodraft on others,
taking turns. No server is asked twice for the same stretch of the stand-in's text, and every answer is checked.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import count, islice
from pathlib import Path
from statistics import median

import httpx

from benchmarks.harness import turns
from benchmarks.harness.contenders import by_pass
from benchmarks.harness.grids import suffix
from benchmarks.harness.servers import IK, LLAMA_SERVER, SETTLE_S, Entrant, command, complete, serving
from benchmarks.harness.tables import machine, print_table, spread
from benchmarks.speed.standings import OURS
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.drafting.rules import SOURCES
from echodraft.engine.loading import load_runtime
from random_models import standin

KINDS = {"Fresh": (0, 8), "Mixed": (0.5, 8), "Edit": (0.9, 31)}  # the share of the answer in the prompt, and its runs
N_CTX = 512
TURN_TOKENS = 12  # a change of slot makes llama.cpp build its graph again
LEAD = "**Over it**"
IK_MTP = "--spec-type mtp:n_max={},p_min=0.0 -mtprot iq4_ks"  # its head then reads a smaller output matrix
NGRAM = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
# The peers' settings, and the kinds of text on which each can differ from the ones before it.
SETTINGS = {
    (IK, "plain"): ("", "Fresh"),
    (IK, "lookup 7"): (suffix(7, 3), "Mixed Edit"),
    (IK, "lookup 15"): (suffix(15, 3), "Edit"),
    (IK, "MTP 1"): (IK_MTP.format(1), "Fresh"),
    (IK, "MTP 3"): (IK_MTP.format(3), "Fresh Mixed"),
    (IK, "both"): (f"{suffix(7, 3)} {IK_MTP.format(3)}", "Mixed Edit"),
    (LLAMA_SERVER, "plain"): ("", "Fresh"),
    (LLAMA_SERVER, "lookup 7"): (f"--spec-type ngram-simple {NGRAM}", "Mixed Edit"),
    (LLAMA_SERVER, "MTP 3"): ("--spec-type draft-mtp --spec-draft-n-max 3", "Fresh"),
    (LLAMA_SERVER, "both"): (f"--spec-type ngram-simple,draft-mtp --spec-draft-n-max 3 {NGRAM}", "Mixed Edit"),
}

Timings = dict[str, dict[str, list[float]]]  # by kind of text and by contender, one for each prompt
Question = tuple[list[int], list[int]]  # a prompt, and its right answer


def questions(kind: str, tokens: int, first: int) -> Iterator[Question]:
    """Yield those whose prompt holds about the stated share of the answer, which a short one may miss by chance."""
    chain, (share, run) = standin.chain(), KINDS[kind]
    for start in count(first + 2500 * list(KINDS).index(kind), tokens + run + 2):
        prompt, answer = standin.prompt(start, share, run, tokens), chain[start + 1 : start + 1 + tokens]
        if abs(len(set(answer) & set(prompt)) / tokens - share) <= 0.15:
            yield prompt, answer


def ask(server: httpx.Client, question: Question) -> tuple[float, float]:
    """Return the speeds of writing and of reading."""
    (prompt, answer), _ = question, time.sleep(SETTLE_S)
    result = complete(server, prompt, len(answer))
    words = result["text"].split()  # a peer that drafts may end a draft's length before the limit
    if len(words) < len(answer) / 2 or words != [f"w{token - 259}" for token in answer[: len(words)]]:
        raise RuntimeError(f"A server left the stand-in's text: {result['text']!r}")
    return (len(words) - 1) / result["decode_s"], len(prompt) / result["read_s"]


def start(args: argparse.Namespace, entrant: Entrant, stack: ExitStack) -> httpx.Client:
    flags = SETTINGS[entrant][0] if entrant in SETTINGS else ""
    line = command(args, entrant[0], flags, n_ctx=N_CTX)
    server = stack.enter_context(serving([word for word in line if word != "-rtr" or "not repacked" not in entrant[1]]))
    complete(server, [5, 6, standin.chain()[-9]], 3)
    return server


def screen(args: argparse.Namespace) -> Timings:
    speeds: Timings = {kind: {} for kind in KINDS}
    for entrant, (_, kinds) in SETTINGS.items():
        with ExitStack() as stack:
            server = start(args, entrant, stack)
            for kind in kinds.split():
                speeds[kind]["|".join(entrant)] = list(ask(server, next(questions(kind, args.screening_tokens, 0))))
    return speeds


def race(args: argparse.Namespace, screening: Timings) -> dict:
    best = {kind: tuple(max(speeds, key=speeds.get).split("|")) for kind, speeds in screening.items()}
    results: dict = {"writing": {kind: {} for kind in KINDS}}
    with ExitStack() as stack:
        ours = start(args, (OURS, ""), stack)
        for kind, speeds in results["writing"].items():
            with ExitStack() as turn:  # one peer at a time, since each holds its own copy of the weights
                servers = [(f"{OURS}|", ours), ("|".join(best[kind]), start(args, best[kind], turn))]
                for question in islice(questions(kind, args.tokens, 500), args.prompts):
                    for name, server in random.sample(servers, 2):
                        speeds.setdefault(name, []).append(ask(server, question)[0])
        status = Path(f"/proc/{ours.pid}/status").read_text()
        results["peak_bytes"] = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    return results


def reading(args: argparse.Namespace) -> dict[str, list[float]]:
    """Drafting only slows a peer's prefill, so these are plain. llama-server's is far slower than these two."""
    entrants = [(OURS, ""), (IK, "plain"), (IK, "plain, not repacked")]
    speeds: dict[str, list[float]] = {"|".join(entrant): [] for entrant in entrants}
    with ExitStack() as stack:
        servers = {entrant: start(args, entrant, stack) for entrant in entrants}
        for seed in range(args.prompts):
            prompt = random.Random(seed).choices(range(10_000, 40_000), k=args.read_tokens - 1)
            prompt.append(standin.chain()[-20])
            for entrant in random.sample(entrants, len(entrants)):
                speeds["|".join(entrant)].append(len(prompt) / complete(servers[entrant], prompt, 1)["read_s"])
    ours, *peers = speeds.items()
    return dict([ours, max(peers, key=lambda peer: median(peer[1]))])


def alone(args: argparse.Namespace) -> Timings:
    """Time plain decoding, lookup, the head and both. Each has a slot of one engine, and they take short turns."""
    speeds: Timings = {kind: {} for kind in KINDS}
    with closing(load_runtime(EngineConfig(model=args.model, n_ctx=N_CTX, slots=4, cache_ram=0))) as runtime:
        modes = {  # each learns apart
            "drafted": (runtime.lookup, {}),
            "lookup-only": (runtime.lookup.fork(), {"draft_model": False}),
            "model-only": (runtime.lookup.fork(without=SOURCES), {}),
            "plain": (runtime.lookup.fork(), {"draft": False}),
        }
        for kind in KINDS:
            for prompt, _ in islice(questions(kind, args.tokens, 500), args.alone_prompts):
                runners = {}
                for mode, (lookup, options) in modes.items():
                    if mode != "plain" or kind == "Fresh":
                        answer = runtime.prompter.prepare(ChatRequest(prompt, args.tokens, **options), lookup, mode)
                        runners[mode] = by_pass(runtime, answer.generation, TURN_TOKENS)
                for mode, lap in turns.race(runners).items():
                    speeds[kind].setdefault(mode, []).append(lap.speed)
    return speeds


def ratios(first: list[float], *others: list[float]) -> str:
    return spread(own / max(theirs) for own, *theirs in zip(first, *others, strict=True))


def race_rows(results: dict) -> Iterator[list[str]]:
    cells = [dict(each) for each in (*results["race"]["writing"].values(), results["reading"])]
    ours = [cell.pop(f"{OURS}|") for cell in cells]
    peers = [cell.popitem() for cell in cells]
    yield ["echodraft, tokens/s", *(spread(speeds, 1) for speeds in ours)]
    yield ["The best peer, tokens/s", *(spread(speeds, 1) for _, speeds in peers)]
    yield ["Which was", *(name.replace("|", ", ") for name, _ in peers)]
    yield [LEAD, *(ratios(own, theirs) for own, (_, theirs) in zip(ours, peers, strict=True))]


def alone_rows(speeds: Timings) -> Iterator[list[str]]:
    yield ["Over our plain decoding", ratios(speeds["Fresh"]["drafted"], speeds["Fresh"]["plain"]), "", "", ""]
    for title, modes in {"lookup alone": ["lookup-only"], "the head alone": ["model-only"]}.items():
        yield [f"Over {title}", *(ratios(each["drafted"], *map(each.get, modes)) for each in speeds.values()), ""]


def results_table(results: dict) -> tuple[list[str], list[list[str]]]:
    rows = [*(race_rows(results) if "race" in results and "reading" in results else ())]
    if rows:
        rows.append(
            [
                "Our peak memory over the file",
                f"{results['race']['peak_bytes'] / results['file_bytes']:.2f}",
                "",
                "",
                "",
            ]
        )
    return [results["model"], *KINDS, "Reading"], [*rows, *(alone_rows(results["alone"]) if "alone" in results else ())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a file that standin.py wrote")
    parser.add_argument("results", type=Path, help="a JSON file; the parts that it has already are not run again")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--parts", nargs="+", default=["screening", "race", "reading", "alone"])
    parser.add_argument("--prompts", type=int, default=3, help="of each kind")
    parser.add_argument("--alone-prompts", type=int, default=2, help="for each of our drafters alone")
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--screening-tokens", type=int, default=32)
    parser.add_argument("--read-tokens", type=int, default=128)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    results |= {"model": args.model.stem, "file_bytes": args.model.stat().st_size, "machine": machine()}
    parts = {"screening": lambda: screen(args), "race": lambda: race(args, results["screening"])}
    for name, run in (parts | {"reading": lambda: reading(args), "alone": lambda: alone(args)}).items():
        if name in args.parts and name not in results:
            results[name] = run()
            args.results.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    print_table(f"On {results['machine']}:", *results_table(results))


if __name__ == "__main__":
    main()
