"""Throughput and cost for a mix of workloads, served one request at a time."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from echodraft.util.errors import EchodraftError

Mix = Mapping[str, float]
_SWEEP = (0.0, 0.25, 0.5, 0.75, 1.0)


def parse_mix(text: str, workloads: Collection[str]) -> dict[str, float]:
    """Read shares of requests, such as "edit=0.3,chat=0.7". They need not add up to 1."""
    mix = {}
    try:
        for part in text.split(","):
            name, share = part.rsplit("=", 1)
            mix[name.strip()] = float(share)
    except ValueError:
        raise EchodraftError(f"--mix must look like edit=0.3,chat=0.7, not {text!r}.") from None
    if unknown := [name for name in mix if name not in workloads]:
        raise EchodraftError(f"--mix names {unknown[0]!r}, but the workloads are {', '.join(workloads)}.")
    if not all(0 <= share < math.inf for share in mix.values()) or not any(mix.values()):
        raise EchodraftError("The shares in --mix must be 0 or more, and not all 0.")
    return {name: share / sum(mix.values()) for name, share in mix.items()}


def capacity(workloads: Mapping[str, Any], mix: Mix, price_per_hour: float | None) -> dict[str, Any]:
    """Predict the mix, and how that moves as its first workload's share goes from nothing to all."""
    moving, *others = mix
    rest = sum(mix[name] for name in others)
    sweep = []
    if others:
        # The other workloads share what is left in their own proportions, or evenly if all of them have none.
        proportions = {name: mix[name] / rest if rest else 1 / len(others) for name in others}
        for share in _SWEEP:
            shifted = {name: (1 - share) * proportion for name, proportion in proportions.items()}
            shifted[moving] = share
            sweep.append({"share": share, "modes": _predict(workloads, shifted, price_per_hour)})
    return {"mix": dict(mix), "modes": _predict(workloads, mix, price_per_hour), "moving": moving, "sweep": sweep}


def _predict(workloads: Mapping[str, Any], mix: Mix, price_per_hour: float | None) -> dict[str, Any]:
    """Times add up, and speeds do not. They include prefill."""
    prediction = {}
    for mode in workloads[next(iter(mix))]["modes"]:
        tokens = sum(share * workloads[name]["modes"][mode]["mean_tokens"] for name, share in mix.items())
        seconds = sum(share * workloads[name]["modes"][mode]["mean_seconds"] for name, share in mix.items())
        cost = price_per_hour / 3600 * seconds / tokens * 1e6 if price_per_hour and tokens else None
        prediction[mode] = {
            "tokens_per_second": tokens / seconds,
            "requests_per_hour": 3600 / seconds,
            "cost_per_million_tokens": cost,
        }
    return prediction
