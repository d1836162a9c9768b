"""Fitting a model to the free memory of its GPUs, in the order of llama-server's --fit.

The context is cut first. If that is not enough, experts move to the CPU, and then whole layers. What the user has set
is left alone.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from echodraft.backends.llama.context import CELL_STEP
from echodraft.backends.llama.dry_run import HOST, CompanionLoader, DryRun
from echodraft.backends.sizing import AMPLE_CONTEXT, kv_cache_bytes
from echodraft.config.engine import EngineConfig
from echodraft.util.progress import logger, warn_once

T = TypeVar("T")
# A recurrent model keeps a whole state for each row that may be taken back. It gets the most that leave an ample
# context, or else the last.
_SNAPSHOTS = (31, 15, 7, 3)


class Fit(NamedTuple):
    config: EngineConfig
    snapshots: int | None = None


def fit(config: EngineConfig, mtp: bool, companions: Sequence[CompanionLoader]) -> Fit:
    if config.fit == "off" or config.split_mode == "tensor":  # there one device stands for several
        return Fit(config)
    with closing(DryRun(config, mtp, companions)) as dry:
        budgets = _budgets(dry, config)
        with_host = budgets | {HOST: kv_cache_bytes(config)}
        ample = dry.longest if config.n_ctx is not None else min(dry.longest, AMPLE_CONTEXT)
        snapshots = next((each for each in _SNAPSHOTS if _fits(dry, budgets, ample, each)), _SNAPSHOTS[-1])
        least = dry.longest if config.n_ctx is not None else min(max(config.fit_ctx, CELL_STEP), dry.longest)
        if _fits(dry, budgets, least, snapshots):
            lengths = [dry.longest, *range((dry.longest - 1) // CELL_STEP * CELL_STEP, least, -CELL_STEP)]
            n_ctx = _first(lengths, lambda length: _fits(dry, with_host, length, snapshots)) or least
            if n_ctx < dry.longest:
                logger.info(f"The context is {n_ctx:,} tokens, which is what {_describe(budgets)} holds.")
            return Fit(config.replace(n_ctx=n_ctx), snapshots)
        layers, has_experts = dry.model.layers, dry.model.header.has("_exps.weight")
    if config.is_placed:
        return Fit(config.replace(n_ctx=least), snapshots)

    def placement_fits(placed: EngineConfig) -> bool:
        with closing(DryRun(placed, mtp, companions)) as other:
            return _fits(other, budgets, least, snapshots)

    small = config.replace(n_ctx=least)
    placements = [small.replace(n_cpu_moe=count) for count in range(1, layers + 1)] if has_experts else []
    # llama.cpp counts the output as a layer, and a head's layers too.
    placements += [small.replace(cpu_moe=has_experts, gpu_layers=count) for count in range(layers + 2, 0, -1)]
    placed = _first(placements, placement_fits)
    if not placed:
        warn_once(f"No layer of the model fits {_describe(budgets)}, so it runs on the CPU.")
        return Fit(config.replace(gpu_layers=0))
    warn_once(f"The model does not fit {_describe(budgets)}, so it runs as with {_flags(placed)}.")
    return Fit(placed, snapshots)


def _budgets(dry: DryRun, config: EngineConfig) -> dict[str, int]:
    """One margin serves every device. Of a list that is too short, so does the last."""
    margins = [*config.fit_target, *[config.fit_target[-1]] * len(dry.model.devices)]
    return {
        device.name: device.free_bytes() - (margin << 20)
        for device, margin in zip(dry.model.devices, margins, strict=False)
    }


def _fits(dry: DryRun, budgets: dict[str, int], n_ctx: int, snapshots: int) -> bool:
    needed = dry.bytes_needed(n_ctx, snapshots)
    return all(needed[device] <= max(budget, 0) for device, budget in budgets.items())


def _first(choices: Sequence[T], fits: Callable[[T], bool]) -> T | None:
    """Choices take less and less memory. The first is tried at once, since it usually fits."""
    if fits(choices[0]):
        return choices[0]
    index = bisect_left(choices, True, lo=1, key=fits)
    return choices[index] if index < len(choices) else None


def _describe(budgets: dict[str, int]) -> str:
    return f"the {max(sum(budgets.values()), 0) / 1e9:.1f} GB that may be used of {' and '.join(budgets)}"


def _flags(placed: EngineConfig) -> str:
    if placed.n_cpu_moe:
        return f"-c {placed.n_ctx} -ncmoe {placed.n_cpu_moe}"
    return f"-c {placed.n_ctx} -ngl {placed.gpu_layers}{' -cmoe' if placed.cpu_moe else ''}"
