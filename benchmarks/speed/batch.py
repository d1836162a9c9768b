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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import llama_cpp

from benchmarks.harness.grids import ik_simple, ik_suffix, llama_simple
from benchmarks.harness.prompts import paragraphs_to_rewrite, prompts_for
from benchmarks.harness.servers import (
    IK,
    LLAMA_SERVER,
    OURS,
    SETTLE_S,
    add_race_options,
    complete,
    server_command,
    serving,
)
from benchmarks.harness.tables import machine, print_table, ratios, spread
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.config.engine import BatchConfig
from echodraft.config.request import RequestParams
from echodraft.engine.loading import load_runtime
from echodraft.tools.batch.openai_work import OpenAiWork
from echodraft.tools.batch.output_file import writing
from echodraft.tools.batch.request_file import RequestFile
from echodraft.tools.batch.runner import run_batch
from echodraft.util.machine import default_threads

LONGEST_PROMPT = 350  # tokens
N_CTX = 512
BATCH = "`echodraft batch`"

Prompts = list[list[int]]
Answerer = Callable[[Prompts], int]  # returns the number of tokens written


class Turn(NamedTuple):
    rows: int
    seconds: float
    tokens: int


Contender = Callable[[argparse.Namespace], AbstractContextManager[Answerer]]
Turns = dict[str, list[Turn]]  # by contender


@contextmanager
def in_batch(args: argparse.Namespace) -> Iterator[Answerer]:
    def answer(prompts: Prompts) -> int:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "in.jsonl")
            answers = Path(folder, "out.jsonl")
            bodies = ({"prompt": prompt, "max_tokens": args.tokens, "temperature": 0} for prompt in prompts)
            rows = ({"custom_id": str(at), "url": "/v1/completions", "body": body} for at, body in enumerate(bodies))
            source.write_text("\n".join(map(json.dumps, rows)))
            with writing(answers, 0o600) as output:
                run_batch(runtime, OpenAiWork(RequestFile(source), RequestParams()), output, "benchmark", source)
            lines = answers.read_text("utf-8").splitlines()
        return sum(json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in lines)

    with closing(load_runtime(BatchConfig(model=args.model))) as runtime:
        yield answer


@contextmanager
def served(program: str, flags: str, clients: int, args: argparse.Namespace) -> Iterator[Answerer]:
    with serving(server_command(args, program, flags, clients, N_CTX)) as server, ThreadPoolExecutor(clients) as pool:
        complete(server, [100, 101, 102], 2)
        ask = partial(complete, server, limit=args.tokens)
        yield lambda prompts: sum(answer.tokens for answer in pool.map(ask, prompts))


@contextmanager
def in_loop(args: argparse.Namespace) -> Iterator[Answerer]:
    """llama-cpp-python's Llama, through its leanest call."""

    def answer(prompts: Prompts) -> int:
        written = 0
        for prompt in prompts:
            for token in islice(llama.generate(prompt, temp=0, top_k=1), args.tokens):
                if llama_cpp.llama_vocab_is_eog(llama._model.vocab, token):
                    break
                written += 1
        return written

    threads = default_threads()
    llama = llama_cpp.Llama(
        str(args.model), n_ctx=4096, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )
    with closing(llama):
        yield answer


def drafting_name(clients: int) -> str:
    return f"`serve -np {clients}`"


def plain_name(clients: int) -> str:
    return f"`serve -np {clients} --no-draft`"


# ik_llama.cpp refuses to draft with several slots.
IK_LOOKUP = {"suffix 3, 3": ik_suffix(3, 3), "suffix 7, 3": ik_suffix(7, 3), "ngram-simple 3, 3": ik_simple(3, 3)}
RIVALS = {
    **{f"{IK}, 1 slot, {name}": partial(served, IK, flags, 1) for name, flags in IK_LOOKUP.items()},
    **{f"{IK}, {n} slots": partial(served, IK, "", n) for n in (4, 8)},
    f"{LLAMA_SERVER}, 8 slots, lookup": partial(served, LLAMA_SERVER, f"{llama_simple(4, 7)} --kv-unified", 8),
    "A loop over llama-cpp-python": in_loop,
}


def mixed_rows(args: argparse.Namespace) -> Prompts:
    """Alternate the two kinds of row. There are too few real requests to rewrite, so paragraphs follow them."""
    template = ChatTemplate(open_tokenizer(args.model))
    extraction = prompts_for(args.data, "json_extract", template)
    rewriting = prompts_for(args.data, "rewrite", template) + paragraphs_to_rewrite(args.data, template)
    extraction = [prompt for prompt in extraction if len(prompt) <= LONGEST_PROMPT][: args.rows]
    rewriting = [prompt for prompt in rewriting if len(prompt) <= LONGEST_PROMPT][: args.rows]
    fewest = min(len(extraction), len(rewriting))
    if fewest < args.rows:
        sys.exit(f"The data has only {fewest} short rows of one kind.")
    random.Random(0).shuffle(rewriting)
    return list(chain.from_iterable(zip(extraction, rewriting, strict=True)))


def timed(name: str, answer: Answerer, rows: Prompts) -> Turn:
    time.sleep(SETTLE_S)
    started = time.perf_counter()
    tokens = answer(rows)
    turn = Turn(len(rows), time.perf_counter() - started, tokens)
    print(name, turn, file=sys.stderr)
    return turn


def time_alone(args: argparse.Namespace, name: str, contender: Contender, rows: Prompts) -> Turn:
    with contender(args) as answer:
        return timed(name, answer, rows)


def race(args: argparse.Namespace, contenders: dict[str, Contender], prompts: Prompts) -> Turns:
    names = list(contenders)
    turns: Turns = {name: [] for name in names}
    with ExitStack() as stack:
        answerers = {name: stack.enter_context(contenders[name](args)) for name in names}
        for at in range(0, len(prompts), args.turn):
            for name in random.sample(names, len(names)):
                turns[name].append(timed(name, answerers[name], prompts[at : at + args.turn]))
    return turns


def gain(ours: list[Turn], theirs: list[Turn]) -> str:
    return ratios((turn.seconds for turn in theirs), (turn.seconds for turn in ours))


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
    add_race_options(parser)
    parser.add_argument("--rows", type=int, default=12, help="of each kind")
    parser.add_argument("--screening", type=int, default=8, help="rows on which the rivals are compared")
    parser.add_argument("--turn", type=int, default=8, help="rows in a turn")
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--clients", type=int, nargs="+", default=[8], help="of our server")
    args = parser.parse_args()
    prompts = mixed_rows(args)
    screened = {}
    for name, contender in ({BATCH: in_batch} | RIVALS).items():
        screened[name] = [time_alone(args, name, contender, prompts[: args.screening])]
    report(f"The screening of {args.screening} rows", args.model, screened)

    fastest = min(RIVALS, key=lambda name: screened[name][0].seconds)
    contenders = {BATCH: in_batch, fastest: RIVALS[fastest]}
    contenders |= {drafting_name(n): partial(served, OURS, "", n) for n in args.clients}
    contenders |= {plain_name(n): partial(served, OURS, "--no-draft", n) for n in args.clients}
    turns = race(args, contenders, prompts)
    report(f"The race of {len(prompts)} rows", args.model, turns)


if __name__ == "__main__":
    main()
