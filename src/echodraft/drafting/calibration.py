"""A first measurement of the cost curve, made once for each model and machine."""

import random
import time

from echodraft.backends.base import Backend, Batch, BatchEntry
from echodraft.drafting.cost import CostModel
from echodraft.util.disk_cache import cache_get, cache_put

# Single rows recur, since every other size is judged against them. A size that comes twice running shows what a change
# of size costs.
_SIZES = (
    *(1, 4, 1, 1, 8, 2, 2, 1, 1, 16, 4, 3, 1, 1, 8, 5, 4, 4, 1, 1, 12),
    *(1, 32, 1, 6, 7, 2, 2, 16, 3, 3, 1, 1, 9, 24, 1, 64, 1, 32, 1, 1),
)
_ALWAYS = 6  # sizes measured however slow the model is
_BUDGET_S = 6.0
_KIND = "cost-3"


def load_costs(backend: Backend, vocabulary_size: int, width: int = 0) -> CostModel:
    """Warm the model up, and return its cached costs or else new ones. Smaller passes are padded to `width`."""
    costs = CostModel.restore(cache_get(_KIND, _identity(backend, width)), backend.tile)
    backend.forward(Batch([BatchEntry(0, [0], 1)]))
    if not costs.observed:
        _calibrate(costs, backend, vocabulary_size, width)
        save_costs(costs, backend, width)
    backend.truncate(0, 0)
    return costs


def save_costs(costs: CostModel, backend: Backend, width: int = 0) -> None:
    cache_put(_KIND, _identity(backend, width), costs.state())


def _identity(backend: Backend, width: int) -> str:
    return f"{backend.identity}, padded to {width}" if width else backend.identity


def _calibrate(costs: CostModel, backend: Backend, vocabulary_size: int, width: int) -> None:
    choose = random.Random(0)  # varied tokens, so that a mixture of experts loads as many experts as real text would
    deadline = time.perf_counter() + _BUDGET_S
    cached = 1

    def is_unpadded(size: int) -> bool:
        return width > 0 and size > width

    sizes = [size for size in _SIZES if size <= min(backend.max_outputs, backend.n_ctx)]
    for done, rows in enumerate(sorted(sizes, key=is_unpadded)):  # padded passes keep one graph
        if done >= _ALWAYS and time.perf_counter() > deadline:
            break
        tokens = choose.choices(range(vocabulary_size), k=rows)
        tokens += [tokens[-1]] * (width - rows)
        if cached + len(tokens) > backend.n_ctx:
            cached = backend.truncate(0, 0)
        entry = BatchEntry(0, tokens, len(tokens))
        started = time.perf_counter()
        backend.forward(Batch([entry]))
        costs.observe(rows, cached, time.perf_counter() - started)
        cached += len(tokens)
