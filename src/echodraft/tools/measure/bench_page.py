"""A benchmark's report as one self-contained web page."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from itertools import count
from pathlib import PureWindowsPath
from typing import Any

import jinja2

from echodraft.tools.measure.bench import FLOOR, Measured
from echodraft.tools.measure.bench_tables import bench_tables, setting, verdict


def render_report(report: Mapping[str, Any], rows: Sequence[Measured], *, quotes: bool = False) -> str:
    """The page is made for sharing, so only with `quotes` does it get an answer, a path or a server's address."""
    if not quotes:
        report, rows = _without_paths(report, rows)
    template = resources.files("echodraft.tools.measure").joinpath("bench_page.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    bars = []
    for name, summary in report["workloads"].items():
        for mode, times in summary["modes"].items():
            bars.append({"workload": name, "mode": mode, **times["tokens_per_second"]})
    points: list[dict[str, Any]] = []
    for row in rows:
        for mode, timing in row.timings.items():
            if timing.decode_s and timing.tokens:
                speed = (timing.tokens - 1) / timing.decode_s
                points.append({"copied": row.copied, "mode": mode, "speed": speed, "place": row.place})
    # A sample that shows both copying and fresh text.
    sample = min(rows, key=lambda row: abs(row.copied - 0.7))
    quote = {"place": sample.place, "spans": list(sample.timings.values())[-1].spans}
    return environment.from_string(template).render(
        report=report,
        setting=setting(report),
        verdict=verdict(report),
        tables=list(bench_tables(report)),
        modes=list(sample.timings),
        bars=bars,
        points=points,
        top=max([1.0, *(bar["high"] or bar["value"] for bar in bars), *(point["speed"] for point in points)]),
        quote=quote if quotes else None,
    )


def _without_paths(report: Mapping[str, Any], rows: Sequence[Measured]) -> tuple[dict[str, Any], list[Measured]]:
    """Keep only the last part of the model's name, and number the workloads that are named after the user's files."""
    labels = {FLOOR, *(row.workload for row in rows if row.labelled)}
    all_numbered = (f"workload {number}" for number in count(1))
    numbered = (name for name in all_numbered if name not in labels)
    names = {name: name if name in labels else next(numbered) for name in report["workloads"]}
    shown = {
        **report,
        "model": PureWindowsPath(report["model"]).name,  # this class knows both kinds of slash
        "url": "not named" if report["url"] else None,
        "workloads": {names[name]: summary for name, summary in report["workloads"].items()},
    }
    if capacity := report.get("capacity"):
        shown["capacity"] = {**capacity, "moving": names[capacity["moving"]]}
    return shown, [replace(row, place=names[row.workload]) for row in rows]
