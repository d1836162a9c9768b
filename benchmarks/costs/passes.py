"""What a pass of several rows costs on our kernels, on llama.cpp's and on ik_llama.cpp, at given lengths of context."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import httpx

from benchmarks.harness.contenders import copy_kv
from benchmarks.harness.servers import IK_FLAGS, serving
from benchmarks.harness.tables import machine, print_table, spread
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from echodraft.util.machine import default_threads

LONGEST_PASS = 512
LONGEST_DRAFT = 64  # larger passes are prompts, which want logits for their last row alone
SETTLE_S = 0.02  # for the last contender's threads to stop spinning

Timer = Callable[[list[int]], float]


def local(backend: LlamaBackend, context: int) -> Timer:
    def time_pass(tokens: list[int]) -> float:
        started = time.perf_counter()
        backend.forward(Batch([BatchEntry(0, tokens, len(tokens) if len(tokens) <= LONGEST_DRAFT else 1)]))
        seconds = time.perf_counter() - started
        if backend.truncate(0, context) != context:
            raise RuntimeError("The context was lost.")
        return seconds

    return time_pass


def served(server: httpx.Client, prompt: list[int]) -> Timer:
    """The rows are the end of a prompt whose start is cached, so only the last of them gets logits."""

    def ask(tokens: list[int]) -> dict:
        request = {"prompt": prompt + tokens, "n_predict": 1, "temperature": 0, "top_k": 1, "cache_prompt": True}
        request["logit_bias"] = [[300, 100]]  # random weights may choose half a character, which fails the request
        return server.post("/completion", json=request).raise_for_status().json()["timings"]

    def time_pass(tokens: list[int]) -> float:
        if (timings := ask(tokens))["prompt_n"] != len(tokens):
            raise RuntimeError(f"The server read {timings['prompt_n']} tokens in place of {len(tokens)}.")
        return timings["prompt_ms"] / 1000

    ask([])
    return time_pass


def measure(
    timers: dict[str, Timer], rows: int, rounds: int, draw: Callable[[int], list[int]]
) -> dict[str, list[float]]:
    """Short passes run three times in a turn, since the first wakes the threads and builds the graph."""
    times = {name: [] for name in timers}
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            time.sleep(SETTLE_S)
            times[name].append(statistics.median(timers[name](draw(rows)) for _ in range(3 if rows <= 16 else 1)))
    return times


def report(model: Path, args: argparse.Namespace, stack: ExitStack) -> Iterator[list[str]]:
    n_ctx, threads = max(args.contexts) + 2 * LONGEST_PASS, args.threads or default_threads()
    ours, stock = (
        stack.enter_context(
            closing(
                open_llama(
                    EngineConfig(model=model, n_ctx=n_ctx, threads=threads, slots=1),
                    kernels=Kernels(instruction_set=isa),
                    max_rows=LONGEST_PASS,
                )
            )
        )
        for isa in (instruction_set(), None)
    )
    command = [args.ik, "-m", model, "-t", threads, "-c", n_ctx, *IK_FLAGS, "--cache-ram", 0, "--ctx-checkpoints", 0]
    server = args.ik and stack.enter_context(serving(command))
    words = list(range(3, ours.vocabulary_size))
    random.Random(0).shuffle(words)

    def draw(count: int) -> list[int]:
        """Never the same first token twice running, or the server would find more of the prompt in its cache."""
        words.insert(0, words.pop())
        return [words[0], *random.choices(words, k=count - 1)]

    prompt = []
    for context in sorted(args.contexts):
        while len(prompt) < context:
            prompt += (piece := draw(min(LONGEST_PASS, context - len(prompt))))
            ours.forward(Batch([BatchEntry(0, piece, 1)]))
        copy_kv(ours.context.handle, stock.context.handle)
        stock.context.lengths[0] = context
        probe = [BatchEntry(0, draw(8), 8)]
        found, expected = (backend.forward(Batch(probe)).logits[0] for backend in (ours, stock))
        gap = abs(found - expected).mean() / expected.std()
        timers = {"ours": local(ours, context), "stock": local(stock, context)}
        for backend in (ours, stock):
            backend.truncate(0, context)
        timers |= {"ik_llama.cpp": served(server, prompt)} if server else {}
        cells = []
        for rows in args.rows:
            times = measure(timers, rows, args.rounds if rows <= 16 else max(1, args.rounds // 3), draw)
            own, *others = times.values()
            ratios = (spread(theirs / ours for ours, theirs in zip(own, other, strict=True)) for other in others)
            cells.append("; ".join([f"{1000 * statistics.median(own):,.1f} ms", *ratios]))
        yield [f"{model.stem} at {context:,} tokens", *cells, f"{gap:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--contexts", type=int, nargs="+", default=[600])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 512])
    parser.add_argument("--rounds", type=int, default=9, help="a third as many for passes of over 16 rows")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's server")
    args = parser.parse_args()
    rows = []
    for model in args.models:
        with ExitStack() as stack:
            rows += report(model, args, stack)
    rival = "; over ik_llama.cpp's" * bool(args.ik)
    title = f"On {machine(args.threads)}. A cell has our time; our speed over stock's{rival}."
    print_table(title, ["Rows", *map(str, args.rows), "Logits' distance from stock's, in deviations"], rows)


if __name__ == "__main__":
    main()
