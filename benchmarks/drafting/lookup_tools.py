"""The classic rule and its caches beside llama.cpp's lookup tools. This measures drafting, not generation."""

import argparse
import json
import mmap
import os
import re
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness.processes import ECHODRAFT, run, run_once
from benchmarks.harness.tables import print_table, spread
from benchmarks.inputs.linux_corpus import SIZES_MB
from echodraft import Drafter
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.models.finding import find_gguf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ("-c", 4096, "--spec-draft-n-max", 8)


def upstream(tools: Path, model: Path, text: Path, cache: Path | None) -> dict[str, float]:
    static = ("-lcs", cache) if cache else ()
    done = run(tools / "llama-lookup-stats", "-m", model, "--no-escape", "-f", text, *SETTINGS, *static)
    found = {name: float(value) for name, value in re.findall(r"([nt]_\w+) += ([\d.]+)", done.log)}
    per_token = 1000 * found["t_draft"] / found["n_drafted"]
    return found | {"draft_us_per_token": per_token, "load_ms": found["t_draft_flat"], "peak_mb": done.peak_mb}


def ours(model: Path, text: Path, cache: Path | None) -> dict[str, float]:
    static = ("-lcs", cache) if cache else ()
    return json.loads(
        run(*ECHODRAFT, "replay", "-m", model, "--rule", "classic", "-f", text, *SETTINGS, *static, "--json").output
    )


def cold_and_touched(cache: Path, tokens: list[int]) -> str:
    with cache.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        request = Drafter([1.0] * 9, static=cache, rule="classic").start(tokens[:2])
        marks = [time.perf_counter()]
        for token in tokens[2:102]:
            request.draft(8)
            request.extend([token])
            marks.append(time.perf_counter())
        del request
        before = psutil.Process().memory_info().rss
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            sum(mapped[:: mmap.PAGESIZE])
            touched = psutil.Process().memory_info().rss - before
    opened, first, hundredth = (1000 * (marks[at] - started) for at in (0, 1, -1))
    return (
        f"Cold: open after {opened:.1f} ms, first draft after {first:.1f}, 100th after {hundredth:.0f}. "
        f"Fully touched: {touched / 1e6:.0f} MB."
    )


def plot(labels: list[str], times: dict[str, list[float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure, axis = plt.subplots(figsize=(7, 3), layout="constrained")
    for (name, values), colour in zip(times.items(), ("#9aa5b1", "#52606d", "#0b7a75"), strict=True):
        axis.semilogy(labels, values, "o-", label=name, color=colour)
    axis.set_ylabel("µs a drafted token")
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(path, facecolor="white", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext/wiki.test.raw")
    parser.add_argument("work", type=Path, help="the folder that linux_corpus.py filled")
    parser.add_argument("--b9222", type=Path, required=True, help="the folder of that release's tools")
    parser.add_argument("--current", type=Path, required=True, help="the folder of a current llama.cpp's tools")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    model, held_out = find_gguf(MODEL), args.work / "held-out.txt"
    cases, builds = {"wiki, none": (args.data / "wikitext/wiki.test.raw", None, None)}, []
    for size in SIZES_MB:
        corpus, theirs, mine = (args.work / f"linux-{size}.{suffix}" for suffix in ("txt", "bin", "edc"))
        create = (
            args.b9222 / "llama-lookup-create",
            "-m",
            model,
            "-c",
            512,
            "--no-escape",
            "-f",
            corpus,
            "-lcs",
            theirs,
        )
        runs = (
            run_once(args.work / f"create-{size}.json", *create),
            run(*ECHODRAFT, "cache", "build", "-m", model, "-o", mine, corpus),
        )
        facts = [f"{r.seconds:.1f} s, {r.peak_mb:,.0f} MB" for r in runs] + [
            f"{p.stat().st_size / 1e6:.1f}" for p in (theirs, mine)
        ]
        builds.append([f"{size} MB", *facts])
        cases[f"Linux, {size} MB"] = (held_out, theirs, mine)
    print_table("Building", ["Corpus", "b9222", "echodraft", "Its file, MB", "Our file, MB"], builds)

    rows, times, peaks = [], {"llama.cpp b9222": [], "llama.cpp now": [], "echodraft": []}, []
    for label, (text, theirs, mine) in cases.items():
        mine_runs, peers = [ours(model, text, mine)], []
        for tools in (args.b9222, args.current):  # ours runs before, between and after
            peers.append(upstream(tools, model, text, theirs))
            mine_runs.append(ours(model, text, mine))
        own = [each["draft_us_per_token"] for each in mine_runs]
        for values, value in zip(
            times.values(), [*(peer["draft_us_per_token"] for peer in peers), median(own)], strict=True
        ):
            values.append(value)
        old, new = (peer["draft_us_per_token"] for peer in peers)
        apart = " / ".join(f"{mine_runs[0][name] / peers[0][name] - 1:+.2%}" for name in ("n_drafted", "n_accept"))
        loads = f"{peers[0]['load_ms']:,.0f} / {median(each['load_ms'] for each in mine_runs):.1f}"
        rows.append(
            [label, f"{old:.1f}", f"{new:.1f}", spread(own, 3), spread((old / t for t in own), 0), apart, loads]
        )
        peaks.append(peers[0]["peak_mb"])
    header = ["Text, corpus", "b9222", "Now", "echodraft", "Times less", "Drafted / accepted", "Load ms, b9222 / ours"]
    print_table("Microseconds a drafted token", header, rows)
    print(f"\nThe largest cache adds {peaks[-1] - peaks[0]:,.0f} MB to b9222's peak memory.")
    print(cold_and_touched(mine, open_tokenizer(model).encode(held_out.read_text("utf-8")[:2000])))
    if args.plot:
        plot(list(cases), times, args.plot)


if __name__ == "__main__":
    main()
