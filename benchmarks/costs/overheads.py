"""What surrounds the passes, on a stand-in: loading, the time outside llama.cpp, and the portable build."""

import argparse
import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness.servers import IK, command, serving
from benchmarks.harness.tables import machine, print_table, spread
from benchmarks.speed.heads import N_CTX, ask, questions
from benchmarks.speed.standings import OURS
from echodraft.backends.llama.library import api
from echodraft.chat.completion import outcome_of
from echodraft.chat.request import ChatRequest
from echodraft.config.engine import EngineConfig
from echodraft.config.sampling import SamplingParams
from echodraft.engine.loading import load_runtime

SAMPLINGS = {
    "greedy": SamplingParams(),
    "with temperature, top-k and top-p": SamplingParams(temperature=0.7, top_k=20, top_p=0.95, seed=0),
}


def loading(args: argparse.Namespace) -> Iterator[list[str]]:
    """The first start of each fills the page cache, and ours measures its cost curve, so that one is left out."""
    seconds: dict[str, list[float]] = {OURS: [], IK: []}
    for program in [OURS, IK] * (args.rounds + 1):
        started = time.perf_counter()
        with serving(command(args, program, "", n_ctx=N_CTX)):
            seconds[program].append(time.perf_counter() - started)
    yield from ([f"Seconds until {program} serves", spread(each[1:], 1)] for program, each in seconds.items())


def outside(args: argparse.Namespace) -> Iterator[list[str]]:
    calls: list[tuple[float, float]] = []

    def timing(name: str) -> object:
        def timed(*arguments: object) -> int:
            started, status = time.perf_counter(), function(*arguments)
            calls.append((started, time.perf_counter()))
            return status

        function = getattr(api, name)
        return patch.object(api, name, timed)

    asked = questions("Fresh", args.tokens, 500)
    config = EngineConfig(model=args.model, n_ctx=N_CTX, slots=1)
    with timing("llama_decode"), timing("llama_process"), closing(load_runtime(config)) as runtime:
        for title, sampling in SAMPLINGS.items():
            shares = []
            for prompt, answer in islice(asked, args.rounds):
                stats = outcome_of(runtime.submit(ChatRequest(prompt[-4:], len(answer), sampling)).result()).stats
                first_token = calls[-1][1] - stats.decode_s
                inside = sum(end - max(start, first_token) for start, end in calls if end > first_token)
                shares.append(100 * (1 - inside / stats.decode_s))
            yield [f"Decoding outside llama.cpp, {title}, %", spread(shares, 1)]


def portability(args: argparse.Namespace) -> Iterator[list[str]]:
    """llama-server's folder has the same llama.cpp as the wheel, compiled for this processor."""
    with ExitStack() as stack:
        serve = command(args, OURS, "", n_ctx=N_CTX)
        servers = [stack.enter_context(serving(serve))]
        with patch.dict(os.environ, LLAMA_CPP_LIB_PATH=str(args.llama_server.absolute().parent)):
            servers.append(stack.enter_context(serving(serve)))
        ratios = []
        for prompt, answer in islice(questions("Fresh", args.tokens, 500), args.rounds):
            speeds = {server: ask(server, (prompt[-4:], answer))[0] for server in random.sample(servers, 2)}
            ratios.append(speeds[servers[0]] / speeds[servers[1]])
    yield ["Speed of the installed llama.cpp over a native build", spread(ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a file that standin.py wrote")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, required=True, help="built with shared libraries beside it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160)
    args = parser.parse_args()
    rows = (row for part in (loading, outside, portability) for row in part(args))
    print_table(f"On {machine()}:", [args.model.stem, ""], rows)


if __name__ == "__main__":
    main()
