"""Make every published table, and write it into docs/benchmarks.md and the README.

The models and each result are kept in WORK, and what is there already is not made again, so the same command goes on
after an interruption. A table is left out if an option that it needs is not given.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks import pages
from benchmarks.inputs.models import STAND_INS, WEIGHT_TYPES, make_model

PEERS = "--ik {ik} --llama-server {llama_server}"
RACE = "speed.race {data} {work}/race.json --screening {work}/screening.json " + PEERS
LEARNED = "drafting.learned_heads {data} {work}"
TYPE_MODELS = " ".join(f"{{work}}/{name}.gguf" for name in WEIGHT_TYPES)


def heads(name: str, options: str = PEERS) -> str:
    return f"speed.heads {{work}}/{name}.gguf {{work}}/{name}.json {options}"


# By the name of its table, a module under benchmarks and its arguments. A name in braces stands for that option.
PROGRAMS = {
    "screening": RACE + " -m {work}/360M-Q4_0.gguf --prompts 0",
    "race": RACE + " -m {work}/1.7B-Q4_K_M.gguf --prompts 6",
    STAND_INS[0]: heads(STAND_INS[0]),
    STAND_INS[1]: heads(STAND_INS[1]),
    # The two small ones are quick, and their speed is the least steady.
    STAND_INS[2]: heads(STAND_INS[2], "--prompts 6 --alone-prompts 4 " + PEERS),
    "wrong-head": heads("wrong-head", "--parts alone --alone-prompts 4"),
    "learned-thinking": LEARNED + " -m {thinking_model} --temperature 0.6",
    "learned-experts": LEARNED + " -m {experts_model}",
    "short-lists": "drafting.short_lists {vocabulary} {texts}",
    "batch": "speed.batch {data} -m {work}/1.7B-Q4_K_M.gguf " + PEERS,
    "busy": "speed.busy {work}/135M-Q8_0.gguf",
    "types": "costs.passes " + TYPE_MODELS + " --rows 1 8 256 --ik {ik}",
    "long-context": "costs.passes {work}/Q4_K.gguf --contexts 16000 --rows 1 8 256 --ik {ik}",
    "overheads": "costs.overheads {work}/4B-Q4_K.gguf --ik {ik} --native {native}",
    "fidelity": "costs.fidelity {data} {work}/1.7B-Q4_K_M.gguf --windows 8",
    "traces": "drafting.traces {data}",
    "context-lengths": "drafting.context_lengths {data}/wikitext/wiki.test.raw",
    "lookup-tools": "drafting.lookup_tools {data} {corpora} --tools {lookup_tools} -m {work}/135M-Q8_0.gguf",
}


def for_avx2(line: str) -> str:
    """Keep the results apart, and take the peers that were built for AVX2 alone."""
    line = line.replace(".json", "-avx2.json")
    return re.sub(r"{(ik|llama_server)}", r"{\1_avx2}", line)


AVX2 = {f"{name}-avx2": for_avx2(PROGRAMS[name]) for name in ("screening", "race", "types")}
COMMANDS = {name: "{python} -m benchmarks." + line for name, line in (PROGRAMS | AVX2).items()} | {
    "limits": "make --silent limits TYPES='q8_0 q4_0 q4_K q5_K q6_K iq4_xs iq3_s iq2_s attention'",
    "audit": "{python} -m echodraft audit -m {work}/135M-Q8_0.gguf -f {data}/traces/rag.jsonl --pairs 100 --json -t 1"
    " --settings off,remote,remote-whole",
}


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that inputs/prepare_data.py made")
    parser.add_argument("work", type=Path, help="a folder for models and results, which take 12 GB")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's server")
    parser.add_argument("--llama-server", type=Path, help="built from the pinned llama.cpp")
    parser.add_argument("--native", type=Path, help="that build's shared libraries; by default, the server's folder")
    parser.add_argument("--ik-avx2", type=Path, help="built for AVX2 alone")
    parser.add_argument("--llama-server-avx2", type=Path, help="built for AVX2 alone")
    parser.add_argument("--corpora", type=Path, help="the folder that inputs/linux_corpus.py made")
    parser.add_argument("--lookup-tools", type=Path, nargs=2, metavar=("B9222", "CURRENT"), help="llama.cpp's programs")
    parser.add_argument("--vocabulary", type=Path, help="the GGUF file for a head's short list")
    parser.add_argument("--texts", type=Path, nargs="+", help="the texts that the short list should cover")
    parser.add_argument("--thinking-model", type=Path, help="SmolLM3-3B at Q4_K_M")
    parser.add_argument("--experts-model", type=Path, help="Granite 3.1 1B-A400M at Q4_K_M")
    parser.add_argument("--only", nargs="*", choices=COMMANDS, default=COMMANDS, help="by default, all")
    args = parser.parse_args(arguments)
    if args.llama_server and not args.native:
        args.native = args.llama_server.parent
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
    environment = dict(os.environ)
    if name in AVX2:
        environment["ECHODRAFT_ISA"] = "avx2"
    command = command_of(name, args)
    print(shlex.join(command), flush=True)
    return subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout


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
