"""Deciding how a GPU's passes are padded, and saying what that promises. Measurements are cached."""

from collections.abc import Callable
from typing import Any

from echodraft.backends import pass_width
from echodraft.backends.choosing import Opened, checksum
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.padding import Padding
from echodraft.config.engine import EngineConfig
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.progress import logger

# Aligned prefill repeats up to a pass of a cached prompt, and the last answer. That is cheap if a pass takes this long.
CHEAP_PREFILL_S = 0.15
_WORTH_SAYING = 1.5
_KIND = "padding-1"


def with_padding(opened: Opened, vocabulary_size: int) -> Opened:
    """Make a GPU's output exact, unless the user has declined. Call this once the passes have their final graph."""
    backend = opened.backend
    if not isinstance(backend, LlamaBackend) or not backend.context.config.kernels.padded:
        return opened
    config = backend.context.config.engine

    def measure_widths() -> list[tuple[int, float]]:
        logger.info("Timing passes on the GPU (once for each model and machine)...")
        return list(pass_width.measure_widths(backend).items())

    def is_bit_equal(width: int) -> bool:
        # A new driver may bring new kernels, which the checksum shows.
        key = width, backend.n_ctx, sorted(backend.context.exposed_layers), checksum(backend, vocabulary_size, width)
        return bool(_once(backend, key, lambda: pass_width.is_bit_equal(backend, width, vocabulary_size)))

    def prefill_is_cheap() -> bool:
        seconds = _once(
            backend, "prefill", lambda: pass_width.measure_prefill(backend, vocabulary_size, CHEAP_PREFILL_S)
        )
        return bool(seconds <= CHEAP_PREFILL_S)

    costs = dict(_once(backend, "widths", measure_widths))
    wanted = pass_width.best_width(costs, pass_width.widest_pass(backend))
    widest_first = sorted((each for each in costs if 1 < each <= wanted), reverse=True)
    width = next(filter(is_bit_equal, widest_first), 1)
    aligns = bool(config.exact) or (_can_align(backend, config) and prefill_is_cheap())
    # A window that is restored lies in other cells, so only a prompt that is prefilled afresh is sure of its bits.
    bypasses_cache = aligns and bool(backend.context.model.window)
    padding = Padding(width, shares_passes=not config.exact, aligns_prefill=aligns, bypasses_cache=bypasses_cache)
    promise = _promise(backend, padding) + _price(backend, costs, wanted, width)
    return opened._replace(exact=True, padding=padding, promise=promise)


def _once(backend: LlamaBackend, key: object, measure: Callable[[], Any]) -> Any:
    identity = repr((backend.identity, key))
    value = cache_get(_KIND, identity)
    if value is None:
        value = measure()
        cache_put(_KIND, identity, value)
    return value


def _can_align(backend: LlamaBackend, config: EngineConfig) -> bool:
    """Shared passes and saved files hold other roundings, and a restored window lies in other cells. Without RAM for
    checkpoints, a recurrent model would have to prefill a whole conversation for each turn.
    """
    lacks_checkpoints = backend.window < backend.n_ctx and config.cache_ram == 0
    return not (backend.slots > 1 or config.cache_dir or backend.context.model.window or lacks_checkpoints)


def _promise(backend: LlamaBackend, padding: Padding) -> str:
    how = f"passes are padded to {padding.width} rows" if padding.width > 1 else "passes have one row and no drafts"
    if padding.aligns_prefill:
        return f"Output is exact: {how}."
    others = "the prompt cache and other requests" if backend.slots > 1 else "the prompt cache"
    return f"Drafting changes no output: {how}. At a near tie {others} can, which --exact prevents."


def _price(backend: LlamaBackend, costs: pass_width.Costs, wanted: int, width: int) -> str:
    """Say what exactness costs, where that is much, or where a probe has failed."""
    speeds = {each: pass_width.speed(costs, each, pass_width.EDITS) for each in costs}
    gain = max(speeds.values()) / speeds[width]
    cause = ""
    if width < wanted:
        cause = " Wider passes are not bit-equal here."
    elif not backend.rewinds:
        cause = " This model cannot take padding back."
    gains = [f"be up to {gain:.1f} times as fast on edits"] if cause or gain >= _WORTH_SAYING else []
    if backend.context.model.window:
        gains.append("need less memory for sliding windows")
    return f"{cause} --no-exact would {', and '.join(gains)}." if gains else ""
