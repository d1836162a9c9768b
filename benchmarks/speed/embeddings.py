"""Texts embedded a second through HTTP, beside llama-server. All of its settings take turns, and the fastest counts."""

import argparse
import random
import re
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median

import httpx

from benchmarks.harness.prompts import wikitext_paragraphs
from benchmarks.harness.servers import LLAMA_SERVER, OUR_SERVER, OURS, SETTLE_S, serving
from benchmarks.harness.tables import machine, print_table, ratios, spread
from echodraft.config.retrieval import EMBEDDING_MODEL
from echodraft.models.finding import find_gguf
from echodraft.util.machine import default_threads
from random_models.shapes import requantise

# llama-server's slots and rows in a pass, with flash attention and without.
SETTINGS = [
    f"-np {slots} -c {512 * slots} -b {rows} -ub {rows} -fa {flash}"
    for (slots, rows), flash in product([(1, 512), (8, 512), (32, 512)], ("on", "off"))
]


def requests_of(data: Path, texts: int) -> dict[str, list[list[str]]]:
    """Return each kind's requests. Those of many texts have `texts` sentences, or a quarter as many paragraphs."""
    paragraphs = wikitext_paragraphs(data)
    sentences = [each for paragraph in paragraphs for each in re.split(r"(?<=\.) ", paragraph) if 20 < len(each) < 120]
    long = [each for each in paragraphs if 600 < len(each) < 900]

    def cut(items: list[str], size: int) -> list[list[str]]:
        return [items[at : at + size] for at in range(0, len(items) - size + 1, size)]

    return {
        f"Sentences, {texts} a request": cut(sentences, texts),
        f"Paragraphs, {texts // 4} a request": cut(long, texts // 4),
        "Sentences, one a request": cut(sentences[::-1], 1),
    }


def texts_a_second(server: httpx.Client, requests: list[list[str]]) -> float:
    time.sleep(SETTLE_S)
    started = time.perf_counter()
    for texts in requests:
        server.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).raise_for_status()
    return sum(map(len, requests)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that prepare_data.py made")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--texts", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model, rows = find_gguf(EMBEDDING_MODEL), []
    with ExitStack() as stack:
        # Our conversion keeps some weights in 16 bits, which would slow the peer.
        all_in_8_bits = requantise(model, Path(stack.enter_context(tempfile.TemporaryDirectory()), "m.gguf"), "Q8_0")
        common = ["--embedding", "-t", default_threads()]
        commands = {OURS: [*OUR_SERVER, "-m", model, *common]}
        commands |= {flags: [args.llama_server, "-m", all_in_8_bits, *common, *flags.split()] for flags in SETTINGS}
        servers = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for kind, requests in requests_of(args.data, args.texts).items():
            each_turn = args.texts // 2 if len(requests[0]) == 1 else 1
            speeds = {name: [] for name in servers}
            for turn in range(args.rounds + 1):  # the first warms them up
                for name in random.sample(list(servers), len(servers)):
                    speed = texts_a_second(servers[name], requests[turn * each_turn :][:each_turn])
                    speeds[name] += [speed] if turn else []
            best = max(SETTINGS, key=lambda flags: median(speeds[flags]))
            ours, theirs = speeds[OURS], speeds[best]
            rows.append([kind, spread(ours, 0), spread(theirs, 0), ratios(ours, theirs), f"`{best}`"])
    header = ["all-MiniLM-L6-v2", f"{OURS}, texts/s", f"{LLAMA_SERVER}, texts/s", "Over it", "Its best setting"]
    print_table(f"On {machine()}:", header, rows)


if __name__ == "__main__":
    main()
