"""Rows a minute on extraction to JSON and rewriting: `echodraft batch`, servers with several clients, and a loop.

In each round every contender starts afresh, in a shuffled order, and answers the same rows. Loading is not timed.
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.harness.contenders import Bindings
from benchmarks.harness.grids import simple, suffix
from benchmarks.harness.prompts import prompts_for
from benchmarks.harness.servers import IK, LLAMA_SERVER, add_programs, command, complete, serving
from benchmarks.harness.tables import print_table, spread
from echodraft.backends.machine import default_threads, describe_machine
from echodraft.batch.openai_work import OpenAiWork
from echodraft.batch.output import writing
from echodraft.batch.runner import run_batch
from echodraft.chat.templates import ChatTemplate
from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.models.tokenizers import open_tokenizer
from echodraft.runtime import Runtime

LONGEST_PROMPT = 300  # tokens
N_CTX = 512
BATCH = "`echodraft batch`"
# Each server's program, flags, and number of slots and clients. ik_llama.cpp refuses to draft with several slots.
SERVERS = {
    **{
        f"`serve -np {n} {flags}".strip() + "`": ("echodraft", flags, n) for n in (4, 8) for flags in ("", "--no-draft")
    },
    f"{IK}, 1 slot, lookup": (IK, suffix(7, 3), 1),
    **{f"{IK}, {n} slots": (IK, "", n) for n in (4, 8)},
    f"{LLAMA_SERVER}, 8 slots, lookup": (LLAMA_SERVER, f"{simple(4, 7)} --kv-unified", 8),
}

Prompts = list[list[int]]
Outcome = tuple[float, int]  # seconds, and tokens written


def in_batch(args: argparse.Namespace, prompts: Prompts) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, closing(Runtime.open(EngineConfig(model=args.model))) as runtime:
        source, answers = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        bodies = ({"prompt": prompt, "max_tokens": args.tokens, "temperature": 0} for prompt in prompts)
        rows = ({"custom_id": str(at), "url": "/v1/completions", "body": body} for at, body in enumerate(bodies))
        source.write_text("\n".join(map(json.dumps, rows)))
        started = time.perf_counter()
        with writing(answers, 0o600) as output:
            run_batch(runtime, OpenAiWork(source, RequestParams()), output, "benchmark", source)
        seconds, lines = time.perf_counter() - started, answers.read_text("utf-8").splitlines()
        return seconds, sum(json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in lines)


def served(program: str, flags: str, clients: int, args: argparse.Namespace, prompts: Prompts) -> Outcome:
    with serving(command(args, program, flags, clients, N_CTX)) as server, ThreadPoolExecutor(clients) as pool:
        complete(server, [100, 101, 102], 2)
        started = time.perf_counter()
        tokens = sum(each["tokens"] for each in pool.map(partial(complete, server, limit=args.tokens), prompts))
        return time.perf_counter() - started, tokens


def in_loop(args: argparse.Namespace, prompts: Prompts) -> Outcome:
    bindings = Bindings(args.model, default_threads())
    with closing(bindings.llama):
        started = time.perf_counter()
        tokens = sum(1 for prompt in prompts for _ in bindings.passes(prompt, args.tokens))
        return time.perf_counter() - started, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs(parser)
    parser.add_argument("--rows", type=int, default=100, help="of each kind, in a round")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=160, help="the most in an answer")
    args = parser.parse_args()
    template = ChatTemplate(open_tokenizer(args.model))
    kinds = [
        [prompt for prompt in prompts_for(args.data, name, None, template) if len(prompt) <= LONGEST_PROMPT]
        for name in ("json_extract", "rewrite")
    ]
    if (fewest := min(map(len, kinds))) < args.rows:
        parser.error(f"The data has only {fewest} short rows of one kind.")
    prompts = [prompt for kind in kinds for prompt in kind[: args.rows]]
    contenders = {BATCH: in_batch} | {name: partial(served, *server) for name, server in SERVERS.items()}
    contenders["A loop over llama-cpp-python"] = in_loop
    outcomes: dict[str, list[Outcome]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name in random.sample(list(contenders), len(contenders)):
            outcomes[name].append(contenders[name](args, prompts))
    rows = (
        [
            name,
            spread((60 * len(prompts) / seconds for seconds, _ in own), 1),
            f"{own[0][1]:,}",
            spread(theirs / ours for (theirs, _), (ours, _) in zip(own, outcomes[BATCH], strict=True)),
        ]
        for name, own in outcomes.items()
    )
    title = f"{args.model.stem}, {len(prompts)} rows, on {describe_machine()}:"
    print_table(title, ["", "Rows a minute", "Tokens written", "`batch` over it"], rows)


if __name__ == "__main__":
    main()
