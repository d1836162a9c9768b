"""A benchmark's report as tables of text, for the terminal and the web page alike."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from echodraft.tools.measure.bench import FEWEST_FOR_AN_INTERVAL

_RATIO_HEADINGS = {"over_stock": "over stock", "speedup": "over plain"}


class TextTable(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def bench_tables(report: Mapping[str, Any]) -> Iterator[TextTable]:
    yield _speeds(
        f"Decode speed in tokens/s, with 95% intervals from {FEWEST_FOR_AN_INTERVAL} prompts on",
        "workload",
        report["workloads"],
    )
    yield _speeds("The same, by the share of the output that was copied", "share", report["by_copied_share"])
    yield _latencies(report["workloads"])
    if report.get("capacity"):
        yield _capacity(report["capacity"])


def setting(report: Mapping[str, Any]) -> str:
    """Say what was measured, and where."""
    if report["url"]:
        return f"Server: {report['url']}. Its machine and kernels are not known here."
    return f"Machine: {report['machine']}. Kernels: {report['kernels']}."


def verdict(report: Mapping[str, Any]) -> str:
    """Say in one sentence what a whole request takes, prefill included."""
    if not report["had_cores"]:
        return (
            "No ratio is given, and these speeds are too low: the threads did not each get a core. "
            "Close other programs or lower -t, and run it again."
        )
    seconds = report["whole_request"]
    baseline, before = next(iter(seconds.items()))
    after = list(seconds.values())[-1]
    if len(seconds) == 1:
        return f"A whole request takes {after:.2f} s on this server."
    without = "on llama.cpp's kernels without drafting" if baseline == "stock" else "without drafting"
    ratio = f"{before / after:.2f} times as fast"
    return f"A whole request takes {after:.2f} s with echodraft and {before:.2f} s {without}: {ratio}."


def _speeds(title: str, label: str, groups: Mapping[str, Any]) -> TextTable:
    first = next(iter(groups.values()))
    ratios = {key: heading for key, heading in _RATIO_HEADINGS.items() if first.get(key)}
    columns = [label, "n", "copied", "accepted", *first["modes"], *ratios.values()]
    if "same_text" in first:
        columns.append("same")
    rows = []
    for name, summary in groups.items():
        *_, last = summary["modes"].values()
        accepted = f"{last['accepted'] / last['drafted']:.0%}" if last["drafted"] else "-"
        row = [name, str(summary["prompts"]), f"{summary['copied']:.0%}", accepted]
        row += [_interval(times["tokens_per_second"], 1) for times in summary["modes"].values()]
        row += [_interval(summary[key], 2) for key in ratios]
        if "same_text" in summary:
            row.append(str(summary["same_text"]))
        rows.append(row)
    return TextTable(title, columns, rows)


def _latencies(workloads: Mapping[str, Any]) -> TextTable:
    rows = []
    for name, summary in workloads.items():
        for mode, times in summary["modes"].items():
            seconds = [times["first_token_s"]["p50"], *times["latency_s"].values()]
            rows.append([name, mode, *(f"{value:.2f}" for value in seconds)])
    return TextTable("Seconds for a request", ["workload", "mode", "first token, p50", "p50", "p95", "p99"], rows)


def _capacity(capacity: Mapping[str, Any]) -> TextTable:
    points = [("your mix", capacity)]
    points += [(f"{capacity['moving']} {point['share']:.0%}", point) for point in capacity["sweep"]]
    rows = []
    for name, point in points:
        for mode, figures in point["modes"].items():
            cells = ["-" if value is None else f"{value:,.2f}" for value in figures.values()]
            rows.append([name, mode, *cells])
    columns = ["mix", "mode", "tokens/s", "requests/hour", "cost of 1M tokens"]
    return TextTable("Capacity, one request at a time, with prompts included", columns, rows)


def _interval(figure: Mapping[str, Any], digits: int) -> str:
    spread = "" if figure["low"] is None else f" ({figure['low']:.{digits}f}-{figure['high']:.{digits}f})"
    return f"{figure['value']:.{digits}f}{spread}"
