"""Timing prompts plain and drafted, and summing the times up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.tools.inputs.samples import Sample, by_workload
from echodraft.tools.measure.cores import had_cores
from echodraft.tools.measure.subjects import Subject, Timing

FLOOR = "floor"
_BANDS = {"under 25%": 0.25, "25 to 75%": 0.75, "over 75%": 2.0}
_RUN_CHARACTERS = 8
_RESAMPLES = 1000
FEWEST_FOR_AN_INTERVAL = 8  # prompts; resampling fewer gives intervals that are far too narrow


@dataclass(frozen=True)
class Measured:
    workload: str
    place: str
    copied: float
    timings: dict[str, Timing]
    labelled: bool = True  # as in `Sample`


def measure(subject: Subject, samples: Sequence[Sample]) -> Iterator[Measured]:
    """Take the workloads in turn and swap the modes' order each round, so that drift in the machine favours none."""
    for turn, group in enumerate(zip_longest(*by_workload(samples).values())):
        for index, sample in enumerate(filter(None, group)):
            order = subject.modes[::-1] if (turn + index) % 2 else subject.modes
            timings = {mode: subject.time(sample, mode) for mode in order}
            copied = copied_share([text for text, _ in timings[subject.modes[-1]].spans], sample.texts)
            in_order = {mode: timings[mode] for mode in subject.modes}
            yield Measured(sample.workload, sample.place, copied, in_order, sample.labelled)


def copied_share(tokens: Sequence[str], sources: Sequence[str]) -> float:
    """Return the share of the output's tokens in a run whose text is in the prompt, or earlier in the output.

    A run has at least two tokens, and so many characters that it does not match by chance. No drafter is asked.
    """
    known = "\0".join([*sources, ""])
    covered: set[int] = set()
    for start, first in enumerate(tokens):
        last_end = min(start + _RUN_CHARACTERS, len(tokens))
        for end in range(start + 2, last_end + 1):
            run = "".join(tokens[start:end]).strip()
            if len(run) >= _RUN_CHARACTERS:  # only the shortest run from each token counts
                if run in known:
                    covered.update(range(start, end))
                break
        known += first
    return len(covered) / max(len(tokens), 1)


def summarise(rows: Sequence[Measured]) -> dict[str, Any]:
    bands: dict[str, list[Measured]] = {name: [] for name in _BANDS}
    for row in rows:
        band = next(name for name, limit in _BANDS.items() if row.copied < limit)
        bands[band].append(row)
    comparable = _had_cores(rows)
    return {
        "had_cores": comparable,
        "workloads": {name: _summary(group, comparable) for name, group in by_workload(rows).items()},
        "whole_request": _whole_request([row for row in rows if row.workload != FLOOR] or rows),
        "by_copied_share": {name: _summary(group, comparable) for name, group in bands.items() if group},
        "prompts": [_prompt_report(row) for row in rows],
    }


def _prompt_report(row: Measured) -> dict[str, Any]:
    report: dict[str, Any] = {"place": row.place, "workload": row.workload, "copied": row.copied}
    for mode, timing in row.timings.items():
        report[mode] = {"tokens": timing.tokens, "first_token_s": timing.first_token_s, "decode_s": timing.decode_s}
    return report


def _had_cores(rows: Sequence[Measured]) -> bool:
    """Judge each mode of each workload by itself, since a short burst of other work may have met only one."""
    for group in by_workload(rows).values():
        for mode in group[0].timings:
            times = [row.timings[mode].cores for row in group]
            if not had_cores([each for each in times if each is not None]):
                return False
    return True


def _whole_request(rows: Sequence[Measured]) -> dict[str, float]:
    """Return each mode's mean seconds for a request. Other kernels may write more or less, so lengths are evened."""

    def seconds(timing: Timing, tokens: int) -> float:
        return timing.first_token_s + timing.decode_s * (max(tokens - 1, 1) / max(timing.tokens - 1, 1))

    modes = list(rows[0].timings)
    last = modes[-1]
    return {mode: fmean(seconds(row.timings[mode], row.timings[last].tokens) for row in rows) for mode in modes}


def _summary(rows: Sequence[Measured], comparable: bool) -> dict[str, Any]:
    # Row 0 is the sample itself. The other rows resample its prompts, the same ones for every mode.
    picks = np.vstack(
        [np.arange(len(rows)), np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))]
    )
    modes = {}
    speeds = {}
    for mode in rows[0].timings:
        timings = [row.timings[mode] for row in rows]
        tokens, first, decode = np.array([(t.tokens, t.first_token_s, t.decode_s) for t in timings]).T
        speeds[mode] = _ratio((tokens - 1).clip(0)[picks].sum(axis=1), decode[picks].sum(axis=1))
        modes[mode] = {
            "tokens_per_second": _interval(speeds[mode], len(rows)),
            "first_token_s": _percentiles(first),
            "latency_s": _percentiles(first + decode),
            "drafted": sum(t.drafted for t in timings),
            "accepted": sum(t.accepted for t in timings),
            "mean_tokens": float(tokens.mean()),
            "mean_seconds": float((first + decode).mean()),
        }
    summary: dict[str, Any] = {
        "prompts": len(rows),
        "copied": float(np.mean([row.copied for row in rows])),
        "modes": modes,
    }
    if "plain" in speeds:
        for key, baseline in (("speedup", "plain"), ("over_stock", "stock")):
            if baseline in speeds:
                summary[key] = _interval(_ratio(speeds["drafted"], speeds[baseline]), len(rows)) if comparable else None
        summary["same_text"] = sum(row.timings["plain"].text == row.timings["drafted"].text for row in rows)
    return summary


def _ratio(over: NDArray[np.float64], under: NDArray[np.float64]) -> NDArray[np.float64]:
    ratio: NDArray[np.float64] = np.divide(over, under, out=np.zeros_like(over), where=under > 0)
    return ratio


def _interval(resampled: NDArray[np.float64], count: int) -> dict[str, float | None]:
    low = high = None
    if count >= FEWEST_FOR_AN_INTERVAL:
        low, high = np.percentile(resampled[1:], [2.5, 97.5]).tolist()
    return {"value": float(resampled[0]), "low": low, "high": high}


def _percentiles(values: NDArray[np.float64]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 95, 99)}
