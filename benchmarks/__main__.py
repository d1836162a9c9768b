"""Make every published table, and write it into docs/benchmarks.md and the README.

The models and each result are kept in WORK, and what is there already is not made again, so the same command goes on
after an interruption. A table is left out if an option that it needs is not given.
"""

import argparse
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import pages
from benchmarks.inputs.models import STAND_IN, WEIGHT_TYPES, make_model

PEERS = "--ik {ik} --llama-server {llama_server}"
THINKING, CHAT, EXPERTS = (
    f"{{work}}/{name}-Q4_K_M.gguf" for name in ("SmolLM3-3B", "SmolLM2-1.7B", "Granite-1B-A400M")
)
SMALL, SMALLEST = "{work}/SmolLM2-360M-Q4_0.gguf", "{work}/SmolLM2-135M-Q8_0.gguf"
CURVE = "--minutes 5 10 20"
TYPE_MODELS = " ".join(f"{{work}}/{name}.gguf" for name in WEIGHT_TYPES)


def race(name: str, options: str) -> str:
    return f"speed.race {{data}} {{work}}/{name}.json --screening {{work}}/screening.json {PEERS} {options}"


# By the name of its table, a module under benchmarks and its arguments. A name in braces stands for that option.
PROGRAMS = {
    "screening": race("screening", f"-m {SMALL} --prompts 0"),
    "race-thinking": race("race-thinking", f"-m {THINKING} --workloads chat --temperature 0.6 --prompts 4 {CURVE}"),
    "race-chat": race("race-chat", f"-m {CHAT} --draft-model {SMALLEST}"),
    "race-experts": race("race-experts", f"-m {EXPERTS} --workloads chat --prompts 8 --ik-plain {CURVE}"),
    "stand-in": f"speed.heads {{work}}/{STAND_IN}.gguf {{work}}/stand-in.json {PEERS}",
    "learned-thinking": f"drafting.learned_heads {{data}} {{work}} -m {THINKING} --temperature 0.6 {CURVE}",
    "learned-experts": f"drafting.learned_heads {{data}} {{work}} -m {EXPERTS} {CURVE}",
    "embeddings": "speed.embeddings {data} --llama-server {llama_server}",
    "batch": f"speed.batch {{data}} -m {SMALL} {PEERS}",
    "startup": f"costs.startup {THINKING} {PEERS}",
    "types": f"costs.passes {TYPE_MODELS} --rows 1 8 256 --ik {{ik}}",
    "fidelity": f"costs.fidelity {{data}} {CHAT} --windows 4",
    "context-lengths": "drafting.context_lengths {data}/wikitext/wiki.test.raw",
    "lookup-tools": f"drafting.lookup_tools {{data}} {{corpora}} --tools {{lookup_tools}} -m {SMALLEST}",
    "traces": "drafting.traces {data}",
}
COMMANDS = {name: "{python} -m benchmarks." + line for name, line in PROGRAMS.items()} | {
    "audit": f"{{python}} -m echodraft audit -m {SMALLEST} -f {{data}}/traces/rag.jsonl --pairs 60 --json -t 1"
    " --settings off,remote,remote-whole",
}


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that inputs/prepare_data.py made")
    parser.add_argument("work", type=Path, help="a folder for models and results, which take 12 GB")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, help="built from the pinned llama.cpp")
    parser.add_argument("--corpora", type=Path, help="the folder that inputs/linux_corpus.py made")
    parser.add_argument("--lookup-tools", type=Path, nargs=2, metavar=("B9222", "CURRENT"), help="llama.cpp's programs")
    parser.add_argument("--only", nargs="*", choices=COMMANDS, default=COMMANDS, help="by default, all")
    args = parser.parse_args(arguments)
    args.python = sys.executable
    return args


def options_of(name: str) -> list[str]:
    return re.findall(r"{(\w+)}", COMMANDS[name])


def command_of(name: str, args: argparse.Namespace) -> list[str]:
    quoted = {}
    for option in options_of(name):
        value = getattr(args, option)
        words = value if isinstance(value, list) else [value]
        quoted[option] = shlex.join(map(str, words))
    return shlex.split(COMMANDS[name].format(**quoted))


def models_of(name: str) -> list[str]:
    return re.findall(r"{work}/(\S+\.gguf)", COMMANDS[name])


def make_table(name: str, args: argparse.Namespace) -> bytes:
    for model in models_of(name):
        make_model(args.work / model)
    command = command_of(name, args)
    print(shlex.join(command), flush=True)
    started = time.perf_counter()
    table = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    print(f"{name} took {time.perf_counter() - started:.0f} s.", flush=True)
    return table


def main() -> None:
    args = parse_options(sys.argv[1:])
    args.work.mkdir(exist_ok=True)
    for name in args.only:
        result = args.work / f"{name}.md"
        if result.exists():
            continue
        missing = [f"--{option.replace('_', '-')}" for option in options_of(name) if getattr(args, option) is None]
        if missing:
            print(f"{name} is left out, since it needs {' and '.join(missing)}.")
        else:
            result.write_bytes(make_table(name, args))
    tables = pages.tables_in(args.work)
    for page in pages.PAGES:
        page.write_text(pages.with_tables(page.read_text("utf-8"), tables), "utf-8")


if __name__ == "__main__":
    main()
