"""What a pass of several rows costs on our kernels, on llama.cpp's and on ik_llama.cpp, at given lengths of context."""

import argparse
import ctypes
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import llama_cpp

from benchmarks.harness.servers import IK_FLAGS, serving
from benchmarks.harness.tables import machine, print_table, ratios
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from echodraft.util.machine import default_threads

LONGEST_PASS = 512
SHORT_PASS = 16  # rows
LONGEST_DRAFT = 64  # larger passes are prompts, which want logits for their last row alone
MOST_GAP = 0.2  # of the logits' deviation; rounding gives a tenth of that
SETTLE_S = 0.02  # for the last contender's threads to stop spinning

Timer = Callable[[list[int]], float]


def copy_kv(source: object, target: object) -> None:
    """Prefill takes longer than the passes that are measured, so it runs once and its cache is copied."""
    size = llama_cpp.llama_state_seq_get_size(source, 0)
    state = (ctypes.c_uint8 * size)()
    llama_cpp.llama_state_seq_get_data(source, state, size, 0)
    if not llama_cpp.llama_state_seq_set_data(target, state, size, 0):
        raise RuntimeError("The KV cache could not be copied.")


def backend_timer(backend: LlamaBackend, context: int) -> Timer:
    def time_pass(tokens: list[int]) -> float:
        started = time.perf_counter()
        backend.forward(Batch([BatchEntry(0, tokens, len(tokens) if len(tokens) <= LONGEST_DRAFT else 1)]))
        seconds = time.perf_counter() - started
        if backend.truncate(0, context) != context:
            raise RuntimeError("The context was lost.")
        return seconds

    return time_pass


def server_timer(server: httpx.Client, prompt: list[int]) -> Timer:
    """The rows are the end of a prompt whose start is cached, so only the last of them gets logits."""

    def ask(tokens: list[int]) -> dict:
        request = {"prompt": prompt + tokens, "n_predict": 1, "temperature": 0, "top_k": 1, "cache_prompt": True}
        request["logit_bias"] = [[300, 100]]  # random weights may choose half a character, which fails the request
        return server.post("/completion", json=request).raise_for_status().json()["timings"]

    def time_pass(tokens: list[int]) -> float:
        timings = ask(tokens)
        if timings["prompt_n"] != len(tokens):
            raise RuntimeError(f"The server ran {timings['prompt_n']} tokens in place of {len(tokens)}.")
        return timings["prompt_ms"] / 1000

    ask([])
    return time_pass


def measure(
    timers: dict[str, Timer], rows: int, rounds: int, draw: Callable[[int], list[int]]
) -> dict[str, list[float]]:
    """Short passes run three times in a turn, since the first wakes the threads and builds the graph."""
    times = {name: [] for name in timers}
    repeats = 3
    if rows > SHORT_PASS:
        repeats = 1
        rounds = max(1, rounds // 3)
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            time.sleep(SETTLE_S)
            times[name].append(statistics.median(timers[name](draw(rows)) for _ in range(repeats)))
    return times


def report(model: Path, args: argparse.Namespace, stack: ExitStack) -> Iterator[list[str]]:
    n_ctx = max(args.contexts) + 2 * LONGEST_PASS
    threads = args.threads or default_threads()

    def open_with(kernels: Kernels) -> LlamaBackend:
        config = EngineConfig(model=model, n_ctx=n_ctx, threads=threads, slots=1)
        return stack.enter_context(closing(open_llama(config, kernels=kernels, max_rows=LONGEST_PASS)))

    ours = open_with(Kernels(instruction_set=instruction_set()))
    stock = open_with(Kernels(instruction_set=None))
    if args.ik:
        no_caches = ["--cache-ram", 0, "--ctx-checkpoints", 0]
        server = stack.enter_context(serving([args.ik, "-m", model, "-t", threads, "-c", n_ctx, *IK_FLAGS, *no_caches]))
    vocabulary = list(range(3, ours.vocabulary_size))
    random.Random(0).shuffle(vocabulary)

    def draw(count: int) -> list[int]:
        """Never the same first token twice running, or the server would find more of the prompt in its cache."""
        vocabulary.insert(0, vocabulary.pop())
        return [vocabulary[0], *random.choices(vocabulary, k=count - 1)]

    prompt = []
    for context in sorted(args.contexts):
        while len(prompt) < context:
            piece = draw(min(LONGEST_PASS, context - len(prompt)))
            prompt += piece
            ours.forward(Batch([BatchEntry(0, piece, 1)]))
        copy_kv(ours.context.handle, stock.context.handle)
        stock.context.lengths[0] = context
        probe = [BatchEntry(0, draw(8), 8)]
        found, expected = (backend.forward(Batch(probe)).logits[0] for backend in (ours, stock))
        gap = abs(found - expected).mean() / expected.std()
        timers = {"ours": backend_timer(ours, context), "stock": backend_timer(stock, context)}
        for backend in (ours, stock):
            backend.truncate(0, context)
        if args.ik:
            timers["ik_llama.cpp"] = server_timer(server, prompt)
        if gap > MOST_GAP:
            raise RuntimeError(f"Our logits are {gap:.2f} deviations from those of llama.cpp's kernels.")
        for rows in args.rows:
            own, *others = measure(timers, rows, args.rounds, draw).values()
            speedups = [ratios(other, own) for other in others]
            yield [model.stem, f"{context:,}", str(rows), f"{1000 * statistics.median(own):,.1f}", *speedups]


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
    header = ["Type", "Context", "Rows", "Our milliseconds", "Speed over llama.cpp's kernels"]
    print_table(f"On {machine(args.threads)}:", header + (["Speed over ik_llama.cpp"] if args.ik else []), rows)


if __name__ == "__main__":
    main()
