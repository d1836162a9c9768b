"""Our CPU kernels on more and more threads, beside llama.cpp's."""

import random
import statistics
import time
from contextlib import ExitStack, closing

from benchmarks.gpu.bench import Bench
from echodraft.backends.base import Batch, BatchEntry
from echodraft.backends.opening import open_backend
from echodraft.config.engine import EngineConfig
from echodraft.util.machine import usable_cores

TITLE = "Milliseconds for a pass on the CPU alone"
MODELS = ("4B", "35B-A3B-fifth")
THREADS = (1, 2, 4, 8, 16)
ROWS = (1, 4, 8)
KERNELS = {"auto": "ours", "stock": "llama.cpp's"}
_REPEATS = 3


def measure(bench: Bench, model: str) -> dict:
    config = EngineConfig(model=bench.model(model), n_ctx=512, slots=1, gpu_layers=0, head=False)
    results = {}
    with ExitStack() as stack:
        opened = {name: open_backend(config.replace(kernels=name, threads=THREADS[1]), 256) for name in KERNELS}
        backends = {name: stack.enter_context(closing(each.backend)) for name, each in opened.items()}
        for threads in (each for each in THREADS if each <= usable_cores()):
            times: dict[str, list[float]] = {}
            for rows in ROWS:
                for _ in range(1 + _REPEATS):  # the first builds the graph
                    for name, backend in backends.items():
                        backend.threads, started = threads, time.perf_counter()
                        backend.forward(Batch([BatchEntry(0, random.choices(range(3, 256), k=rows), rows, drafted=0)]))
                        times.setdefault(f"{name} {rows}", []).append(time.perf_counter() - started)
            results[str(threads)] = {name: statistics.median(each[1:]) for name, each in times.items()}
    return results


def table(results: dict) -> tuple[list[str], list[list[object]]]:
    columns = {f"{name} {rows}": f"{rows}-row pass, {whose}" for rows in ROWS for name, whose in KERNELS.items()}
    rows = [
        [model, threads, *(f"{1000 * seconds[column]:.1f}" for column in columns)]
        for model, result in results.items()
        for threads, seconds in result.items()
    ]
    return ["Stand-in", "Threads", *columns.values()], rows
