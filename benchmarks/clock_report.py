"""Turn the results of `clock.py` into tables and a plot."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, median

from tables import print_table, spread

PEERS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache", "llama-cpp-python")
COPYING = ("code_edit", "rewrite", "json_extract", "agent")

Rows = list[dict]


def ratios(rows: Iterable[dict], name: str, base: str = "plain") -> list[float]:
    return [
        row["speeds"][name] / row["speeds"][base] for row in rows if row["speeds"].get(name) and row["speeds"].get(base)
    ]


def cell(rows: Rows, name: str, base: str = "plain") -> str:
    return spread(found) if (found := ratios(rows, name, base)) else "-"


def best_peer(rows: Rows) -> str:
    return max(PEERS, key=lambda peer: median(ratios(rows, peer) or [0]))


def _compared(row: dict, peer: str) -> bool:
    return "strayed" in row and peer in row["speeds"]


def report(model: str, groups: dict[str, Rows]) -> None:
    lines = [
        ["Plain, tokens/s", *(f"{median(row['speeds']['plain'] for row in rows):.1f}" for rows in groups.values())]
    ]
    for name in ("echodraft", "ceiling", *PEERS, "draft model", "Llama", "llama-server"):
        lines.append([name, *(cell(rows, name) for rows in groups.values())])
    lines.append(
        ["echodraft at 0.7", *(cell(rows, "echodraft, sampled", "plain, sampled") for rows in groups.values())]
    )
    everything = [row for rows in groups.values() for row in rows]
    raced = any(ratios(rows, PEERS[0]) for rows in groups.values())
    if raced:
        lines.append(
            ["Lead over the best peer", *(cell(rows, "echodraft", best_peer(rows)) for rows in groups.values())]
        )
    print_table(f"{model}: decode speed over plain", ["", *groups], (line for line in lines if set(line[1:]) != {"-"}))
    print(f"\n{sum(row['same'] for row in everything)} of {len(everything)} greedy outputs equalled plain.")
    if raced:
        if runs := [peer in row["strayed"] for row in everything for peer in PEERS if _compared(row, peer)]:
            print(f"So did {runs.count(False)} of the peers' {len(runs)}.")
        leads = [median(ratios(groups[w], "echodraft", best_peer(groups[w]))) for w in COPYING if w in groups]
        firsts = (
            row["first_token_s"]["echodraft"] / row["first_token_s"]["llama-server"]
            for row in everything
            if len(row["first_token_s"]) > 1
        )
        print(f"Mean lead: {geometric_mean(leads):.2f}. First token over llama-server's: {spread(firsts)}.")


def plot(models: dict[str, dict[str, Rows]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(1, len(models), figsize=(11, 3), sharey=True, squeeze=False, layout="constrained")
    for axis, (model, groups) in zip(axes[0], models.items(), strict=True):
        for shift, label, colour in ((-0.2, "echodraft", "#0b7a75"), (0.2, "best peer, tuned", "#9aa5b1")):
            heights = [median(ratios(rows, label if shift < 0 else best_peer(rows)) or [0]) for rows in groups.values()]
            axis.bar([place + shift for place in range(len(groups))], heights, 0.4, label=label, color=colour)
        axis.axhline(1, color="black", linewidth=0.8)
        axis.set_xticks(range(len(groups)), [name.replace("_", "\n") for name in groups])
        axis.set_title(model)
    axes[0][0].set_ylabel("Decode speed over plain")
    axes[0][-1].legend(frameon=False)
    figure.savefig(path, facecolor="white", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    models: dict[str, dict[str, Rows]] = {}
    for row in map(json.loads, args.results.read_text().splitlines()):
        spec, _, workload = row["workload"].rpartition("/")
        models.setdefault(row["model"] + (", Spec-Bench" if spec else ""), {}).setdefault(workload, []).append(row)
    for model, groups in models.items():
        report(model, groups)
    if args.plot:
        plot({model: groups for model, groups in models.items() if "Spec-Bench" not in model}, args.plot)


if __name__ == "__main__":
    main()
