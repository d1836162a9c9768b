"""Putting results into the published pages, where a table stands between `<!-- NAME -->` and `<!-- end -->`."""

import json
import re
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.harness.servers import OURS, PEERS
from benchmarks.harness.tables import machine, markdown
from benchmarks.speed import heads
from benchmarks.speed.standings import WITH_HEAD, WORKLOADS, column, interval, over_faster_peer

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
RACES = {"race-thinking": "SmolLM3-3B, thinking", "race-chat": "SmolLM2-1.7B, {}", "race-experts": "Granite, {}"}
MARKED_TABLE = re.compile(r"<!-- ([\w.-]+) -->\n.*?<!-- end -->", re.DOTALL)


def tables_in(work: Path) -> dict[str, str]:
    """Return the programs' outputs by name, with the README's summaries of them."""
    tables = {path.stem: path.read_text("utf-8").strip() for path in work.glob("*.md")}
    if all(name in tables for name in (*RACES, "stand-in")):
        tables["headline"] = _headline(work)
    if "audit" in tables:
        tables["audit"] = _audit_table(json.loads(tables["audit"]))
    return tables


def with_tables(page: str, tables: dict[str, str]) -> str:
    def replacement(marked: re.Match) -> str:
        name = marked[1]
        return f"<!-- {name} -->\n{tables[name]}\n<!-- end -->" if name in tables else marked[0]

    return MARKED_TABLE.sub(replacement, page)


def _headline(work: Path) -> str:
    rows, machines = [], set()
    for name, title in RACES.items():
        results = json.loads((work / f"{name}.json").read_text())
        machines.add(results["machine"])
        for workload, prompts in results["workloads"].items():
            speeds = [f"{geometric_mean(column(prompts, program)):.1f}" for program in (OURS, WITH_HEAD, *PEERS)]
            leads = [interval(over_faster_peer(prompts, program)) for program in (OURS, WITH_HEAD)]
            rows.append([title.format(WORKLOADS[workload].title.lower()), *speeds, *leads])
    stand_in = json.loads((work / "stand-in.json").read_text())
    machines.add(stand_in["machine"])
    if len(machines) > 1:
        raise SystemExit(f"{work} holds results of several machines: {'; '.join(machines)}.")
    ours = heads.race_rows(stand_in)
    speed = median(stand_in["race"]["decode"]["Fresh"][OURS])
    header = ["Tokens a second", OURS, "With a learned head", *PEERS, "Over the faster peer", "The same with the head"]
    hybrid = f"{speed:.1f} tokens a second, or {ours[heads.OVER_BEST_PEER][0]} times the faster peer"
    return f"On {machines.pop()}:\n\n{markdown(header, rows)}\n\nThe hybrid stand-in writes fresh text at {hybrid}."


def _audit_table(report: dict) -> str:
    rows = [
        [f"`{name}`", "{accuracy:.2f} ({low:.2f}-{high:.2f})".format(**result), f"{result['mean_seconds']:.1f}"]
        for name, result in report["settings"].items()
    ]
    header = ["Setting", "Accuracy, with its 95% interval", "Seconds a response"]
    return f"On {machine()}:\n\n{markdown(header, rows)}"
