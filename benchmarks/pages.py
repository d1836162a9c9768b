"""Putting results into the published pages, where a table stands between `<!-- NAME -->` and `<!-- end -->`."""

import json
import re
from pathlib import Path
from statistics import geometric_mean

from benchmarks.harness.servers import OURS, PEERS
from benchmarks.harness.tables import machine, markdown
from benchmarks.inputs.models import STAND_INS
from benchmarks.speed import heads
from benchmarks.speed.standings import TITLES, column, interval, over_faster_peer
from echodraft.util.machine import describe_machine

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
MARKED_TABLE = re.compile(r"<!-- ([\w.-]+) -->\n.*?<!-- end -->", re.DOTALL)


def tables_in(work: Path) -> dict[str, str]:
    """Return the programs' outputs by name, with the README's summaries of them."""
    tables = {path.stem: path.read_text("utf-8").strip() for path in work.glob("*.md")}
    for race in tables.keys() & {"race", "race-avx2"}:
        tables[f"{race}-headline"] = _race_headline(work / f"{race}.json")
    if all(name in tables for name in STAND_INS):
        tables["heads-headline"] = _heads_headline(work)
    if "limits" in tables:
        tables["limits"] = f"On {describe_machine()}, with {tables['limits']}"
    if "audit" in tables:
        tables["audit"] = _audit_table(json.loads(tables["audit"]))
    return tables


def with_tables(page: str, tables: dict[str, str]) -> str:
    def replacement(marked: re.Match) -> str:
        name = marked[1]
        return f"<!-- {name} -->\n{tables[name]}\n<!-- end -->" if name in tables else marked[0]

    return MARKED_TABLE.sub(replacement, page)


def _race_headline(results: Path) -> str:
    rows = []
    for workload, prompts in json.loads(results.read_text())["workloads"].items():
        speeds = [f"{geometric_mean(column(prompts, program)):.1f}" for program in (OURS, *PEERS)]
        rows.append([TITLES[workload], *speeds, interval(over_faster_peer(prompts))])
    return markdown(["SmolLM2-1.7B at Q4_K_M", OURS, *PEERS, "Over the faster peer"], rows)


def _heads_headline(work: Path) -> str:
    rows = []
    for name in STAND_INS:
        results = json.loads((work / f"{name}.json").read_text())
        rows.append([name, *heads.race_rows(results)[heads.OVER_BEST_PEER]])
    return markdown(["Stand-in, over the faster peer", *heads.COLUMNS], rows)


def _audit_table(report: dict) -> str:
    rows = [
        [f"`{name}`", "{accuracy:.2f} ({low:.2f}-{high:.2f})".format(**result), f"{result['mean_seconds']:.1f}"]
        for name, result in report["settings"].items()
    ]
    header = ["Setting", "Accuracy, with its 95% interval", "Seconds a response"]
    return f"On {machine()}:\n\n{markdown(header, rows)}"
