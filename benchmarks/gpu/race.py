"""Tokens a second over HTTP on stand-ins, beside llama-server's plain decoding, lookup and MTP.

Each of its settings first answers other prompts. The best for each kind of text then takes turns with echodraft. No
server is asked twice for the same stretch of the stand-in's text, and every answer is checked.
"""

import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from benchmarks.gpu.bench import HYBRIDS, Bench
from benchmarks.harness.processes import ECHODRAFT
from benchmarks.harness.questions import KINDS, ask, questions
from benchmarks.harness.servers import complete, serving
from benchmarks.harness.tables import spread
from random_models import standin

TITLE = "Our tokens a second over those of llama-server at its best"
MODELS = HYBRIDS
N_CTX = 1024
AT_ONCE = 4  # servers in the screening
_LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m {}"
PLAIN = {"plain": ""}
LOOKUP = {f"lookup {size}": f"--spec-type ngram-simple {_LOOKUP.format(size)}" for size in (7, 15, 31)}
MTP = {f"MTP {depth}": f"--spec-type draft-mtp --spec-draft-n-max {depth}" for depth in (2, 3, 5)}
BOTH = {
    f"lookup {size} and MTP {depth}": f"--spec-type ngram-simple,draft-mtp --spec-draft-n-max {depth} "
    + _LOOKUP.format(size)
    for size, depth in ((7, 3), (15, 3), (31, 3), (15, 5), (31, 5))
}
PEER = PLAIN | LOOKUP | MTP | BOTH

Speeds = dict[str, dict[str, list[float]]]  # by kind of text and by contender, one for each prompt


class Match(NamedTuple):
    ours: dict[str, str]  # flags, by a name for them
    rivals: Iterable[str]
    kinds: Iterable[str] = tuple(KINDS)


MATCHES = (
    Match({"With a head": "", "With a head, `--no-exact`": "--no-exact"}, PEER),
    Match({"With no head": "--no-head", "With no head, `--no-exact`": "--no-head --no-exact"}, PLAIN | LOOKUP),
    Match({"Plain": "--no-draft --no-head"}, PLAIN, ["Fresh"]),
)


@contextmanager
def started(bench: Bench, model: Path, settings: dict[str, str]) -> Iterator[dict[str, httpx.Client]]:
    def start(name: str) -> httpx.Client:
        program = [bench.llama_server] if name in PEER else [*ECHODRAFT, "serve"]
        line = [*program, "-m", model, "-np", 1, "-c", N_CTX, "--cache-ram", 0, *settings[name].split()]
        server = stack.enter_context(serving(line))
        warm_up = standin.prompt(standin.CHAIN - 200, 0.9, 31, 96)
        complete(server, warm_up, 8 if bench.rehearses else 96)
        return server

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            peers = [name for name in settings if name in PEER]
            servers = dict(zip(peers, pool.map(start, peers), strict=True))
        # Ours time their passes at their first load, so each starts alone.
        yield servers | {name: start(name) for name in settings if name not in PEER}


def take_turns(servers: dict[str, httpx.Client], kind: str, tokens: int, first: int, count: int) -> dict:
    speeds: dict[str, list[float]] = {name: [] for name in servers}
    for question in islice(questions(kind, tokens, first), count):
        for name in random.sample(list(servers), len(servers)):
            speeds[name].append(ask(servers[name], question)[0])
    return speeds


def screen(bench: Bench, model: Path, tokens: int) -> Speeds:
    speeds: Speeds = {kind: {} for kind in KINDS}
    names = [next(iter(each)) for each in (PLAIN, LOOKUP, MTP, BOTH)] if bench.rehearses else list(PEER)
    for first in range(0, len(names), AT_ONCE):
        with started(bench, model, {name: PEER[name] for name in names[first : first + AT_ONCE]}) as servers:
            for kind in KINDS:
                speeds[kind] |= take_turns(servers, kind, tokens, 0, 1)
    return speeds


def measure(bench: Bench, name: str) -> dict:
    model, (tokens, prompts) = bench.model(name), (40, 1) if bench.rehearses else (256, 5)
    screening, matches = screen(bench, model, tokens), []
    for ours, rivals, kinds in MATCHES:
        screened = {kind: {each: screening[kind][each] for each in screening[kind] if each in rivals} for kind in kinds}
        best = {kind: max(speeds, key=speeds.get) for kind, speeds in screened.items()}
        with started(bench, model, ours | {each: PEER[each] for each in best.values()}) as servers:
            fields = {kind: {each: servers[each] for each in (*ours, best[kind])} for kind in kinds}
            matches.append({kind: take_turns(field, kind, tokens, 600, prompts) for kind, field in fields.items()})
    return {"screening": screening, "matches": matches}


def table(results: dict) -> tuple[list[str], list[list[object]]]:
    rows = []
    for model, result in results.items():
        for match in result["matches"]:
            for kind, speeds in match.items():
                *ours, (rival, theirs) = speeds.items()
                for name, own in ours:
                    ratio = spread(mine / other for mine, other in zip(own, theirs, strict=True))
                    rows.append([model, name, kind, f"{median(own):.0f}", f"{median(theirs):.0f}", rival, ratio])
    return ["Stand-in", "Ours", "Text", "Our tokens/s", "Its tokens/s", "Its best setting", "Ours over it"], rows
