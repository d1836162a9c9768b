"""Summing up the results of a race."""

import re
import sys
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np

from benchmarks.harness.servers import IK, OURS, PEERS

PLAIN = "echodraft, plain"
WITH_HEAD = "echodraft with a learned head"
SPEED, FIRST_TOKEN, TEXT, TOKENS = range(4)

# One prompt. For each "program|flags": tokens a second, seconds to the first, the text's CRC, and its tokens.
Row = dict[str, list]


class Workload(NamedTuple):
    title: str
    source: str  # a file of traces
    lengths: range  # of the answers that the data set recorded, in tokens


WORKLOADS = {
    "chat": Workload("Chat", "chat", range(sys.maxsize)),
    "short_edit": Workload("Short edits", "code_edit", range(160)),
    "long_edit": Workload("Long edits", "code_edit", range(160, sys.maxsize)),
}


def ranked(rows: Sequence[Row], program: str) -> list[str]:
    """Return a program's settings as "program|flags", the fastest first."""
    names = [name for name in rows[0] if name.startswith(f"{program}|")]
    return sorted(names, key=lambda name: -geometric_mean(row[name][SPEED] for row in rows))


def column(rows: Sequence[Row], program: str, figure: int = SPEED) -> np.ndarray:
    """Return one figure of a program's fastest setting, for each prompt."""
    best = ranked(rows, program)[0]
    return np.array([row[best][figure] for row in rows])


def interval(ratios: np.ndarray) -> str:
    """Format the geometric mean, and its 95% interval from resampling the prompts."""
    means = np.log(np.random.default_rng(0).choice(ratios, (4000, len(ratios)))).mean(axis=1)
    low, high = np.exp(np.percentile(means, [2.5, 97.5]))
    return f"{geometric_mean(ratios):.2f} ({low:.2f}-{high:.2f})"


def over_faster_peer(rows: Sequence[Row], program: str) -> np.ndarray:
    return column(rows, program) / max((column(rows, peer) for peer in PEERS), key=geometric_mean)


def results_table(results: dict) -> tuple[list[str], list[list[str]]]:
    columns = [_figures(rows) for rows in results["workloads"].values()]
    header = [results["model"], *(WORKLOADS[name].title for name in results["workloads"])]
    labels = dict.fromkeys(label for each in columns for label in each)
    return header, [[label, *(each.get(label, "") for each in columns)] for label in labels]


def _figures(rows: Sequence[Row]) -> dict[str, str]:
    speeds = {name: column(rows, name) for name in (OURS, WITH_HEAD, PLAIN, *PEERS)}
    waits = {name: column(rows, name, FIRST_TOKEN) for name in (OURS, *PEERS)}
    shorter_peer_waits = min((waits[peer] for peer in PEERS), key=geometric_mean)
    plain_texts = column(rows, PLAIN, TEXT)
    equal_texts = sum(np.count_nonzero(column(rows, name, TEXT) == plain_texts) for name in (OURS, WITH_HEAD))
    figures = {
        **{f"Tokens/s: {name}": f"{geometric_mean(each):.1f}" for name, each in speeds.items()},
        "**Over the faster peer**": interval(over_faster_peer(rows, OURS)),
        "**Over it with the head**": interval(over_faster_peer(rows, WITH_HEAD)),
        "Prompts lost to it without the head": f"{np.count_nonzero(over_faster_peer(rows, OURS) < 1)} of {len(rows)}",
        "Drafting's gain over plain": interval(speeds[OURS] / speeds[PLAIN]),
        "The head's further gain": interval(speeds[WITH_HEAD] / speeds[OURS]),
        "Drafted texts equal to plain": f"{equal_texts} of {2 * len(rows)}",
        "Tokens in an answer, median": f"{median(column(rows, OURS, TOKENS)):.0f}",
        "Seconds to the first token": f"{median(waits[OURS]):.2f}",
        "Prefill speed over the faster peer": interval(shorter_peer_waits / waits[OURS]),
        **{f"Best setting of {peer}": _describe_flags(ranked(rows, peer)[0]) for peer in PEERS},
    }
    if f"{IK}|" in rows[0]:
        ik_plain = np.array([row[f"{IK}|"][SPEED] for row in rows])
        figures[f"Our plain decoding over that of {IK}"] = interval(speeds[PLAIN] / ik_plain)
    return figures


def _describe_flags(flags: str) -> str:
    """Name the kind of lookup, and the lengths of its match and of its draft."""
    kind = re.search(r"--spec-type ([\w-]+)", flags)
    if not kind:
        return "plain"
    if kind[1].startswith("draft"):
        return "a draft model"
    draft = re.search(r"(?:n_max=|size-m )(\d+)", flags)[1]
    match = re.search(r"(?:match_len=|size_n=|size-n )(\d+)", flags)[1]
    description = f"{kind[1]}, matching {match} and drafting {draft}"
    return f"{description}, autotuned" if "autotune" in flags else description
