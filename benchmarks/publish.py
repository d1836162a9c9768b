"""Write the tables of docs/benchmarks.md and the README's headline from saved results.

A table stands between `<!-- NAME -->` and `<!-- end -->`. It comes from results/NAME.json, which race.py wrote, from
results/heads, which heads.py wrote, or from a file NAME.md that is given here and holds what another script printed.
"""

import argparse
import json
import re
from pathlib import Path
from statistics import geometric_mean

import heads
from standings import OURS, PEERS, TITLES, column, interval, lead, results_table
from tables import markdown

HERE = Path(__file__).parent
PAGES = (HERE.parent / "README.md", HERE.parent / "docs/benchmarks.md")


def from_races() -> dict[str, str]:
    races = {path.stem: json.loads(path.read_text()) for path in sorted((HERE / "results").glob("*.json"))}
    headline = [
        [
            results["model"],
            TITLES[name],
            *(f"{geometric_mean(column(rows, program)):.0f}" for program in (OURS, *PEERS)),
            interval(lead(rows)),
        ]
        for race, results in races.items()
        for name, rows in results["workloads"].items()
        if race.startswith("race")
    ]
    tables = {name: markdown(*results_table(results)) for name, results in races.items()}
    return tables | {"headline": markdown(["SmolLM2", "Task", OURS, *PEERS, "Over the faster peer"], headline)}


def from_heads() -> dict[str, str]:
    tables = [heads.results_table(json.loads(path.read_text())) for path in sorted(HERE.glob("results/heads/*.json"))]
    leads = [[header[0], *row[1:]] for header, rows in tables for row in rows if row[0] == heads.LEAD]
    return {
        "heads": "\n\n".join(markdown(*table) for table in tables),
        "heads-headline": markdown(["Stand-in", *tables[0][0][1:]], leads),
    }


def written(page: str, tables: dict[str, str]) -> str:
    return re.sub(
        r"(<!-- ([\w.-]+) -->\n)(.*?)(<!-- end -->)",
        lambda found: found[1] + (f"{tables[found[2]]}\n" if found[2] in tables else found[3]) + found[4],
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("printed", type=Path, nargs="*")
    everything = (
        from_races() | from_heads() | {path.stem: path.read_text().strip() for path in parser.parse_args().printed}
    )
    for path in PAGES:
        path.write_text(written(path.read_text("utf-8"), everything), "utf-8")
