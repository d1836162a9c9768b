"""Rows a minute on extraction to JSON and rewriting: `echodraft batch`, servers with several clients, and a loop.

The rivals are screened one at a time, since together they would fill the memory. The fastest of them and our own
contenders then start afresh, and take turns at the same rows in a shuffled order.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.contenders import Bindings
from benchmarks.harness.grids import ik_simple, simple, suffix
from benchmarks.harness.prompts import paragraphs_to_rewrite, prompts_for
from benchmarks.harness.servers import IK, LLAMA_SERVER, SETTLE_S, add_programs, command, complete, serving
from benchmarks.harness.tables import machine, markdown, print_table, spread
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.engine import BatchConfig
from echodraft.config.request import RequestParams
from echodraft.engine.loading import load_runtime
from echodraft.tools.batch.openai_work import OpenAiWork
from echodraft.tools.batch.output_file import writing
from echodraft.tools.batch.runner import run_batch
from echodraft.util.machine import default_threads

LONGEST_PROMPT = 350  # tokens
N_CTX = 512
BATCH = "`echodraft batch`"
CLIENTS = (4, 8)

Prompts = list[list[int]]
Answer = Callable[[Prompts], int]  # returns the number of tokens written


class Turn(NamedTuple):
    rows: int
    seconds: float
    tokens: int


Turns = dict[str, list[Turn]]  # by contender


@contextmanager
def in_batch(args: argparse.Namespace) -> Iterator[Answer]:
    def answer(prompts: Prompts) -> int:
        with tempfile.TemporaryDirectory() as folder:
            source, answers = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            bodies = ({"prompt": prompt, "max_tokens": args.tokens, "temperature": 0} for prompt in prompts)
            rows = ({"custom_id": str(at), "url": "/v1/completions", "body": body} for at, body in enumerate(bodies))
            source.write_text("\n".join(map(json.dumps, rows)))
            with writing(answers, 0o600) as output:
                run_batch(runtime, OpenAiWork(source, RequestParams()), output, "benchmark", source)
            lines = answers.read_text("utf-8").splitlines()
        return sum(json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in lines)

    with closing(load_runtime(BatchConfig(model=args.model))) as runtime:
        yield answer


@contextmanager
def served(program: str, flags: str, clients: int, args: argparse.Namespace) -> Iterator[Answer]:
    with serving(command(args, program, flags, clients, N_CTX)) as server, ThreadPoolExecutor(clients) as pool:
        complete(server, [100, 101, 102], 2)
        ask = partial(complete, server, limit=args.tokens)
        yield lambda prompts: sum(each["tokens"] for each in pool.map(ask, prompts))


@contextmanager
def in_loop(args: argparse.Namespace) -> Iterator[Answer]:
    bindings = Bindings(args.model, default_threads())
    with closing(bindings.llama):
        yield lambda prompts: sum(1 for prompt in prompts for _ in bindings.passes(prompt, args.tokens))


DRAFTING = {f"`serve -np {n}`": partial(served, "echodraft", "", n) for n in CLIENTS}
PLAIN = {f"`serve -np {n} --no-draft`": partial(served, "echodraft", "--no-draft", n) for n in CLIENTS}
# ik_llama.cpp refuses to draft with several slots.
IK_LOOKUP = {"suffix 3, 3": suffix(3, 3), "suffix 7, 3": suffix(7, 3), "ngram-simple 3, 3": ik_simple(3, 3)}
RIVALS = {
    **{f"{IK}, 1 slot, {name}": partial(served, IK, flags, 1) for name, flags in IK_LOOKUP.items()},
    **{f"{IK}, {n} slots": partial(served, IK, "", n) for n in (4, 8, 20)},
    f"{LLAMA_SERVER}, 8 slots, lookup": partial(served, LLAMA_SERVER, f"{simple(4, 7)} --kv-unified", 8),
    "A loop over llama-cpp-python": in_loop,
}
CONTENDERS = {BATCH: in_batch} | DRAFTING | PLAIN | RIVALS


def work(args: argparse.Namespace) -> Prompts:
    """Return rows of the two kinds by turns. There are too few real requests to rewrite, so paragraphs follow them."""
    template = ChatTemplate(open_tokenizer(args.model))
    extraction, rewriting = (prompts_for(args.data, name, None, template) for name in ("json_extract", "rewrite"))
    kinds = [
        [prompt for prompt in kind if len(prompt) <= LONGEST_PROMPT][: args.rows]
        for kind in (extraction, rewriting + paragraphs_to_rewrite(args.data, template))
    ]
    if (fewest := min(map(len, kinds))) < args.rows:
        sys.exit(f"The data has only {fewest} short rows of one kind.")
    random.Random(0).shuffle(kinds[1])
    return [prompt for pair in zip(*kinds, strict=True) for prompt in pair]


def timed(name: str, answer: Answer, rows: Prompts) -> Turn:
    time.sleep(SETTLE_S)
    started = time.perf_counter()
    tokens = answer(rows)
    turn = Turn(len(rows), time.perf_counter() - started, tokens)
    print(name, turn, file=sys.stderr)
    return turn


def alone(args: argparse.Namespace, name: str, rows: Prompts) -> Turn:
    with CONTENDERS[name](args) as answer:
        return timed(name, answer, rows)


def race(args: argparse.Namespace, names: Sequence[str], prompts: Prompts) -> Turns:
    turns: Turns = {name: [] for name in names}
    with ExitStack() as stack:
        field = {name: stack.enter_context(CONTENDERS[name](args)) for name in names}
        for at in range(0, len(prompts), args.turn):
            for name in random.sample(names, len(names)):
                turns[name].append(timed(name, field[name], prompts[at : at + args.turn]))
    return turns


def gain(ours: list[Turn], theirs: list[Turn]) -> str:
    return spread(other.seconds / own.seconds for own, other in zip(ours, theirs, strict=True))


def report(title: str, model: Path, turns: Turns) -> None:
    header = [model.stem, "Tokens written", "Rows a minute", "`batch` over it"]
    rows = (
        [
            name,
            f"{sum(turn.tokens for turn in own):,}",
            spread((60 * turn.rows / turn.seconds for turn in own), 1),
            gain(turns[BATCH], own) if name != BATCH else "",
        ]
        for name, own in turns.items()
    )
    print_table(f"{title}, on {machine()}:", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs(parser)
    parser.add_argument("--rows", type=int, default=100, help="of each kind")
    parser.add_argument("--screening", type=int, default=20, help="rows on which the rivals are compared")
    parser.add_argument("--turn", type=int, default=40, help="rows in a turn")
    parser.add_argument("--tokens", type=int, default=160, help="the most in an answer")
    args = parser.parse_args()
    prompts = work(args)
    screened = {name: [alone(args, name, prompts[: args.screening])] for name in (BATCH, *RIVALS)}
    report(f"The screening of {args.screening} rows", args.model, screened)
    fastest = min(RIVALS, key=lambda name: screened[name][0].seconds)
    turns = race(args, [BATCH, fastest, *DRAFTING, *PLAIN], prompts)
    report(f"The race of {len(prompts)} rows", args.model, turns)
    gains = [gain(turns[drafting], turns[plain]) for drafting, plain in zip(DRAFTING, PLAIN, strict=True)]
    print(f"\n{markdown(['Clients', *map(str, CLIENTS)], [['Drafting over plain', *gains]])}")


if __name__ == "__main__":
    main()
