"""What a pass costs on the GPU by its rows, and which width the engine chooses."""

import random
import statistics
import time
from contextlib import closing

from benchmarks.gpu.bench import HYBRIDS, OTHERS, Bench
from echodraft.backends.base import Backend, Batch, BatchEntry
from echodraft.config.engine import EngineConfig
from echodraft.engine.loading import load_runtime

TITLE = "Milliseconds for a padded pass with no drafts, after 512 tokens"
MODELS = (*HYBRIDS, *OTHERS)
ROWS = (1, 2, 4, 8, 16, 24, 32)
CONTEXT, TOKENS = 512, 256
_WARM_UPS = 3


def pass_seconds(backend: Backend, rows: int, length: int, count: int) -> list[float]:
    """Time passes of which one row is kept, as in plain decoding. The slot grows by one token for each."""
    times = []
    for done in range(1, _WARM_UPS + count + 1):
        started = time.perf_counter()
        backend.forward(Batch([BatchEntry(0, [random.randrange(3, TOKENS)] * rows, rows)]))
        backend.truncate(0, length + done)
        times.append(time.perf_counter() - started)
    return times[_WARM_UPS:]


def measure(bench: Bench, model: str) -> dict:
    runtime = load_runtime(EngineConfig(model=bench.model(model), n_ctx=2 * CONTEXT, head=False, general_corpus=False))
    times: dict[str, list[float]] = {str(rows): [] for rows in ROWS}
    with closing(runtime):
        backend, width = runtime.decoder.backend, runtime.info.width
        for _ in range(1 if bench.rehearses else 3):
            backend.truncate(0, 0)
            backend.forward(Batch([BatchEntry(0, random.choices(range(3, TOKENS), k=CONTEXT), 1)]))
            length, count = CONTEXT, 1 if bench.rehearses else 10
            for rows in random.sample(ROWS, len(ROWS)):
                if rows <= backend.max_draft + 1:
                    times[str(rows)] += pass_seconds(backend, rows, length, count)
                    length += _WARM_UPS + count
        chosen = statistics.median(pass_seconds(backend, width, length, count))
    medians = {rows: statistics.median(each) for rows, each in times.items() if each}
    return {"seconds": medians, "width": width, "chosen_s": chosen}


def table(results: dict) -> tuple[list[str], list[list[object]]]:
    rows = []
    for model, result in results.items():
        seconds = result["seconds"]
        cells = [f"{1000 * seconds[str(each)]:.2f}" if str(each) in seconds else "" for each in ROWS]
        rows.append([model, *cells, result["width"], f"{result['chosen_s'] / seconds['1']:.2f}"])
    return ["Stand-in", "1 row", *map(str, ROWS[1:]), "Width chosen", "Its cost over 1 row"], rows
