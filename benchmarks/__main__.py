"""Make every published table, and write it into docs/benchmarks.md and the README.

A table stands between `<!-- NAME -->` and `<!-- end -->`. The models and each result are kept in WORK, and what is
there already is not made again, so the same command goes on after an interruption.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from gguf import GGMLQuantizationType as Type

from benchmarks.harness.tables import machine, markdown
from benchmarks.speed import heads
from benchmarks.speed.standings import OURS, PEERS, TITLES, column, interval, lead
from echodraft.models.finding import find_gguf
from echodraft.util.machine import describe_machine
from random_models import shapes, standin

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
STAND_INS = ("4B-Q4_K", "27B-quarter-IQ4_XS", "35B-A3B-fifth-Q4_K")
TYPES = ("Q4_K", "Q5_K", "IQ4_XS", "IQ3_S", "IQ2_S")
# A word that ends in .gguf or .json names a file in WORK.
COMMANDS = {
    "screening": "speed.race DATA unused.json -m 360M-Q4_0.gguf --screening screening.json --prompts 0 PEERS",
    "race": "speed.race DATA race.json -m 1.7B-Q4_K_M.gguf --screening screening.json --prompts 6 PEERS",
    **{name: f"speed.heads {name}.gguf {name}.json PEERS" for name in STAND_INS[:-1]},
    # The two small ones are quick, and their speed is the least steady.
    STAND_INS[-1]: f"speed.heads {STAND_INS[-1]}.gguf {STAND_INS[-1]}.json --prompts 6 --alone-prompts 4 PEERS",
    "wrong-head": "speed.heads wrong-head.gguf wrong-head.json --parts alone --alone-prompts 4",
    "batch": "speed.batch DATA -m 1.7B-Q4_K_M.gguf PEERS",
    "busy": "speed.busy 135M-Q8_0.gguf",
    "types": f"costs.passes {' '.join(f'{name}.gguf' for name in TYPES)} --rows 1 8 256 --ik IK",
    "long-context": "costs.passes Q4_K.gguf --contexts 16000 --rows 1 8 256 --ik IK",
    "overheads": "costs.overheads 4B-Q4_K.gguf PEERS",
    "fidelity": "costs.fidelity DATA 1.7B-Q4_K_M.gguf same --windows 8",
    "traces": "drafting.traces DATA",
}
# These are run again with AVX2 alone, for us and for the peers.
AVX2 = {f"{name}-avx2": COMMANDS[name].replace(".json", "-avx2.json") for name in ("screening", "race", "types")}
COMMANDS = {name: f"PYTHON -m benchmarks.{line}" for name, line in (COMMANDS | AVX2).items()} | {
    "limits": "make --silent limits TYPES='q8_0 q4_0 q4_K q5_K q6_K iq4_xs iq3_s iq2_s attention'",
    "audit": "PYTHON -m echodraft audit -m 135M-Q8_0.gguf -f DATA/traces/rag.jsonl --pairs 100 --json -t 1"
    " --settings off,remote,remote-whole",
}


def model(path: Path) -> Path:
    """Make the model that has this name, unless it is there."""
    if path.exists():
        return path
    (size, _, kind), scratch = path.stem.rpartition("-"), path.with_suffix(".part")
    if path.stem in TYPES:
        shapes.write_model(scratch, replace(shapes.SHAPES["Llama-3.1-8B"], types=(Type[kind], Type[kind])))
    elif path.stem == "wrong-head":
        standin.write(scratch, standin.SHAPES["0.8B"], accuracy=0)
    elif size in standin.SHAPES:
        standin.write(scratch, standin.SHAPES[size], kind=Type[kind])
    else:
        shapes.requantise(find_gguf(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), scratch, kind)
    return scratch.rename(path)


def run(name: str, args: argparse.Namespace) -> bytes:
    ik, llama_server = args.avx2 if name in AVX2 else (args.ik, args.llama_server)
    given = {"PYTHON": sys.executable, "DATA": args.data, "IK": ik, "LLAMA": llama_server}
    words = shlex.split(COMMANDS[name].replace("PEERS", "--ik IK --llama-server LLAMA"))
    given |= {word: model(args.work / word) for word in words if word.endswith(".gguf")}
    given |= {word: args.work / word for word in words if word.endswith(".json")}
    given |= {word: args.data / word.removeprefix("DATA/") for word in words if word.startswith("DATA/")}
    command = [str(given.get(word, word)) for word in words]
    environment = os.environ | ({"ECHODRAFT_ISA": "avx2"} if name in AVX2 else {})
    print(shlex.join(command), flush=True)
    return subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout


def headline(results: Path) -> str:
    rows = [
        [TITLES[name], *(f"{geometric_mean(column(each, who)):.1f}" for who in (OURS, *PEERS)), interval(lead(each))]
        for name, each in json.loads(results.read_text())["workloads"].items()
    ]
    return markdown(["SmolLM2-1.7B at Q4_K_M", OURS, *PEERS, "Over the faster peer"], rows)


def tables(work: Path) -> dict[str, str]:
    found = {path.stem: path.read_text("utf-8").strip() for path in work.glob("*.md")}
    for race in found.keys() & {"race", "race-avx2"}:
        found[f"{race}-headline"] = headline(work / f"{race}.json")
    if found.keys() >= set(STAND_INS):
        each = [heads.results_table(json.loads((work / f"{name}.json").read_text())) for name in STAND_INS]
        leads = [[header[0], *row[1:]] for header, rows in each for row in rows if row[0] == heads.LEAD]
        found["heads-headline"] = markdown(["Stand-in, over the faster peer", *each[0][0][1:]], leads)
    if "limits" in found:
        found["limits"] = f"On {describe_machine()}, with {found['limits']}"
    if "audit" in found:
        rows = [
            [f"`{name}`", "{accuracy:.2f} ({low:.2f}-{high:.2f})".format(**each), f"{each['mean_seconds']:.1f}"]
            for name, each in json.loads(found["audit"])["settings"].items()
        ]
        header = ["Setting", "Accuracy, with its 95% interval", "Seconds a response"]
        found["audit"] = f"On {machine()}:\n\n{markdown(header, rows)}"
    return found


def written(page: str, tables: dict[str, str]) -> str:
    return re.sub(
        r"(<!-- ([\w.-]+) -->\n)(.*?)(<!-- end -->)",
        lambda found: found[1] + (f"{tables[found[2]]}\n" if found[2] in tables else found[3]) + found[4],
        page,
        flags=re.DOTALL,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that inputs/prepare_data.py made")
    parser.add_argument("work", type=Path, help="a folder for models and results, which take 12 GB")
    parser.add_argument("--ik", type=Path, required=True, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--avx2", type=Path, nargs=2, metavar=("IK", "LLAMA_SERVER"), help="built for AVX2 alone")
    parser.add_argument("--only", nargs="*", choices=COMMANDS, default=COMMANDS, help="by default, all")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    for name in args.only:
        if name in AVX2 and not args.avx2:
            print(f"{name} is left out, since it needs --avx2.")
        elif not (result := args.work / f"{name}.md").exists():
            result.write_bytes(run(name, args))
    for page in PAGES:
        page.write_text(written(page.read_text("utf-8"), tables(args.work)), "utf-8")


if __name__ == "__main__":
    main()
