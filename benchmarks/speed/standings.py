"""Summing up the results of a race."""

import re
from collections.abc import Sequence
from statistics import geometric_mean, median

import numpy as np

from benchmarks.harness.servers import OURS, PEERS

PLAIN = "echodraft, plain"
STOCK = "echodraft, plain on stock kernels"
TITLES = {"code_edit": "Code edits", "rewrite": "Rewrites", "chat": "Chat"}
SPEED, FIRST_TOKEN, TEXT = range(3)

Row = dict[str, list]  # one prompt; for each "program|flags": tokens a second, seconds to the first, the text's CRC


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


def over_faster_peer(rows: Sequence[Row]) -> np.ndarray:
    return column(rows, OURS) / max((column(rows, peer) for peer in PEERS), key=geometric_mean)


def results_table(results: dict) -> tuple[list[str], list[list[str]]]:
    columns = [_figures(rows) for rows in results["workloads"].values()]
    header = [results["model"], *(TITLES.get(name, name) for name in results["workloads"])]
    return header, [[label, *(each[label] for each in columns)] for label in columns[0]]


def _figures(rows: Sequence[Row]) -> dict[str, str]:
    speeds = {name: column(rows, name) for name in (OURS, PLAIN, STOCK, *PEERS)}
    waits = {name: column(rows, name, FIRST_TOKEN) for name in (OURS, *PEERS)}
    shorter_peer_waits = min((waits[peer] for peer in PEERS), key=geometric_mean)
    equal_texts = np.count_nonzero(column(rows, OURS, TEXT) == column(rows, PLAIN, TEXT))
    return {
        **{f"Tokens/s: {name}": f"{geometric_mean(each):.1f}" for name, each in speeds.items()},
        "**Over the faster peer**": interval(over_faster_peer(rows)),
        "Prompts lost to it": f"{np.count_nonzero(over_faster_peer(rows) < 1)} of {len(rows)}",
        "The kernels' gain: plain over stock": interval(speeds[PLAIN] / speeds[STOCK]),
        "Drafting's gain: over plain": interval(speeds[OURS] / speeds[PLAIN]),
        "Texts equal to plain": f"{equal_texts} of {len(rows)}",
        "First token, s: ours, ik, llama-server": ", ".join(f"{median(each):.2f}" for each in waits.values()),
        "Prefill speed over the faster peer": interval(shorter_peer_waits / waits[OURS]),
        **{f"Setting of {peer}": _describe_flags(ranked(rows, peer)[0]) for peer in PEERS},
    }


def _describe_flags(flags: str) -> str:
    """Name the kind of lookup, and the lengths of its match and of its draft."""
    kind = re.search(r"--spec-type ([\w-]+)", flags)
    if not kind:
        return "plain"
    draft = re.search(r"(?:n_max=|size-m )(\d+)", flags)[1]
    match = re.search(r"(?:match_len=|size_n=|size-n )(\d+)", flags)[1]
    description = f"{kind[1]} {match}, {draft}"
    return f"{description}, autotune" if "autotune" in flags else description
