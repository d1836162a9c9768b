"""What surrounds the passes, on a stand-in: loading, the time outside llama.cpp, and the portable build."""

import argparse
import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness.questions import AFTER_SCREENING, N_CTX, Question, ask, questions
from benchmarks.harness.servers import IK, OURS, server_command, serving
from benchmarks.harness.tables import machine, print_table, ratios, spread
from echodraft.backends.llama import api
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
        with serving(server_command(args, program, "", n_ctx=N_CTX)):
            seconds[program].append(time.perf_counter() - started)
    for program, starts in seconds.items():
        yield [f"Seconds until {program} serves", spread(starts[1:], 1)]


def outside_llama_cpp(args: argparse.Namespace) -> Iterator[list[str]]:
    calls: list[tuple[float, float]] = []  # when each began and ended

    def timing(name: str) -> object:
        function = getattr(api, name)

        def timed(*arguments: object) -> int:
            started = time.perf_counter()
            status = function(*arguments)
            calls.append((started, time.perf_counter()))
            return status

        return patch.object(api, name, timed)

    asked = questions("Fresh", args.tokens, AFTER_SCREENING)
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
    command = server_command(args, OURS, "", n_ctx=N_CTX)
    speeds = {"installed": [], "native": []}
    with ExitStack() as stack:
        servers = {"installed": stack.enter_context(serving(command))}
        with patch.dict(os.environ, LLAMA_CPP_LIB_PATH=str(args.native.absolute())):
            servers["native"] = stack.enter_context(serving(command))
        for prompt, answer in islice(questions("Fresh", args.tokens, AFTER_SCREENING), args.rounds):
            for name in random.sample(list(servers), len(servers)):
                speeds[name].append(ask(servers[name], Question(prompt[-4:], answer)).decode)
    yield ["Speed of the installed llama.cpp over a native build", ratios(speeds["installed"], speeds["native"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a stand-in that inputs/models.py wrote")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument(
        "--native", type=Path, required=True, help="the pinned llama.cpp's libraries, built for this processor"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160)
    args = parser.parse_args()
    rows = chain(loading(args), outside_llama_cpp(args), portability(args))
    print_table(f"On {machine()}:", [args.model.stem, ""], rows)


if __name__ == "__main__":
    main()
