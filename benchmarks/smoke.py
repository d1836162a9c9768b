"""Run every benchmark once on tiny models and invented data, to show that it still works. No figure means anything.

It needs llama.cpp's programs on the path. llama-server plays ik_llama.cpp too, without the flags that only that has.
"""

import argparse
import importlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from benchmarks import pages
from benchmarks.__main__ import COMMANDS, PROGRAMS, command_of, models_of, parse_options
from benchmarks.drafting.traces import WORKLOADS
from benchmarks.harness import servers
from benchmarks.inputs import prepare_data
from benchmarks.inputs.models import STAND_IN
from benchmarks.speed import embeddings, heads, race
from random_models import shapes, standin

CORPUS_SIZE = "--sizes 0.02"
# For each program that runs, the arguments that make it small. They come last, and so replace the published ones.
SMALL = {
    "race-chat": "--workloads chat --prompts 1 --screening-prompts 1 --screening-tokens 8 --tokens 16 --minutes 0.04",
    "stand-in": "--prompts 1 --tokens 32 --prefill-tokens 8",
    "learned-thinking": "-m {chat} --minutes 0.04 --prompts 2 --tokens 12",
    "embeddings": "--texts 4 --rounds 1",
    "batch": "--rows 1 --screening 1 --tokens 4 --clients 2",
    "types": "--contexts 16 --rows 1 17 --rounds 1",
    "startup": "--rounds 1",
    "fidelity": "--windows 1 --prompts 2 --tokens 4",
    "traces": "-m {model} --no-suffix-decoding",
    "context-lengths": "-m {model} --no-suffix-decoding --contexts 100 1000 --steps 50 --rounds 2",
    "lookup-tools": CORPUS_SIZE,
}
WITHOUT_A_TABLE = {"costs.layers", "gpu.__main__", "inputs.linux_corpus", "inputs.models", "inputs.prepare_data"}
SCREENED = ("ik_llama.cpp, plain", "llama-server, lookup 7")
TINY_STAND_IN = standin.Shape(4, 256, 256, 1, 1, 16, 50_000)
TINY_TRANSFORMER = shapes.TransformerShape("llama", 1, 256, 256, 2, 1, 128, 20_000)
# Drops the flags that llama-server lacks, with those of drafting, which it spells differently.
FAKE_IK = """#!/bin/sh
for word; do
  shift
  case "$word" in
    -rtr | -mqkv | -muge | -thp | -mtprot | q4_0 | --spec-type | --spec-autotune | *:n_max=*) ;;
    *) set -- "$@" "$word" ;;
  esac
done
exec llama-server "$@"
"""


def invented_text(words: int, seed: int) -> str:
    choose = random.Random(seed)
    return " ".join(choose.choices(["red", "boat", "under", "stone", "market", "the", "and.\n"], k=words))


def write_data(folder: Path) -> None:
    """Write files in the formats of prepare_data.py, and a tree of sources for linux_corpus.py."""
    traces = [
        {"messages": [{"role": "user", "content": invented_text(3, seed)}], "output": invented_text(20, seed)}
        for seed in range(8)
    ]
    files = {f"traces/{name}.jsonl": "\n".join(map(json.dumps, traces)) for name in WORKLOADS}
    files["spec_bench.jsonl"] = "\n".join(json.dumps({"turns": [invented_text(3, seed)]}) for seed in range(2))
    for seed, name in enumerate(["wikitext/wiki.test.raw", "wikitext/wiki.valid.raw", "linux/a.c", "linux/b.rst"]):
        files[name] = invented_text(4000, seed)
    files["wikitext/wiki.valid.raw"] += "\n".join(["A stone. " * 80] * 4)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run_module(module: str, *arguments: object) -> str:
    """Run a program in this process, which saves importing the engine each time, and return what it printed."""
    started = time.perf_counter()
    with patch.object(sys, "argv", [module, *map(str, arguments)]), redirect_stdout(io.StringIO()) as output:
        importlib.import_module(module).main()
    print(f"{module} ran in {time.perf_counter() - started:.1f} s.", flush=True)
    return output.getvalue()


def require_table(name: str, output: str) -> None:
    rows = [line for line in output.splitlines() if line.startswith("|")]
    if len(rows) < 3:  # the header and its rule are two
        sys.exit(f"{name} printed no table:\n{output}")


def check_that_nothing_is_dead() -> None:
    """Every table has a place on a page, and every program is run here."""
    marked = pages.MARKED_TABLE.findall("".join(page.read_text("utf-8") for page in pages.PAGES))
    unpublished = [name for name in COMMANDS if name not in marked and not name.startswith("screening")]
    if unpublished:
        sys.exit(f"No page has a place for these tables: {', '.join(unpublished)}.")
    folder = Path(__file__).parent
    programs = {
        f"{path.parent.name}.{path.stem}" for path in folder.glob("*/*.py") if "\ndef main(" in path.read_text("utf-8")
    }
    not_run = programs - {PROGRAMS[name].split()[0] for name in SMALL} - WITHOUT_A_TABLE
    if not_run:
        sys.exit(f"These programs have no smoke run: {', '.join(not_run)}.")


def run_published(args: argparse.Namespace, stand_in: Path, transformer: Path) -> None:
    for name, small in SMALL.items():
        for model in models_of(name):
            is_stand_in = Path(model).stem == STAND_IN
            if not (args.work / model).exists():
                (args.work / model).symlink_to(stand_in if is_stand_in else transformer)
        _python, _, module, *arguments = command_of(name, args)
        arguments += [
            word.format(model=transformer, chat=args.work / models_of("race-chat")[0]) for word in small.split()
        ]
        output = run_module(module, *arguments)
        require_table(name, output)
        (args.work / f"{name}.md").write_text(output, "utf-8")
    for name in pages.RACES.keys() - SMALL.keys():  # the README's summary takes all three
        for suffix in (".md", ".json"):
            shutil.copy(args.work / f"race-chat{suffix}", args.work / f"{name}{suffix}")
    tables = pages.tables_in(args.work)
    published = "".join(pages.with_tables(page.read_text("utf-8"), tables) for page in pages.PAGES)
    for name, table in tables.items():
        if table not in published:
            sys.exit(f"The table {name} did not reach a page.")


def prepare_from_local_source(folder: Path) -> None:
    """A local repository replaces the public source of one data set."""
    question_file = folder / "source/data/spec_bench/question.jsonl"
    question_file.parent.mkdir(parents=True)
    question_file.write_text("{}\n")
    git = ["git", "-C", folder / "source", "-c", "user.name=smoke", "-c", "user.email=smoke@example.com"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-gpg-sign", "--message=data"]):
        subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    source = SimpleNamespace(url=(folder / "source").as_uri(), commit=commit)
    data_set = prepare_data.DATA_SETS["spec_bench"]._replace(lines=1, sources=[source])
    with patch.dict(prepare_data.DATA_SETS, spec_bench=data_set):
        run_module("benchmarks.inputs.prepare_data", folder / "prepared", "--only", "spec_bench")


def run_all(folder: Path, tools: Path) -> None:
    data = folder / "data"
    corpora = folder / "corpora"
    libraries = Path(find_spec("llama_cpp").origin).with_name("lib")
    write_data(data)
    prepare_from_local_source(folder)
    fake_ik = folder / "ik"
    fake_ik.write_text(FAKE_IK)
    fake_ik.chmod(0o755)
    stand_in = standin.write(folder / "4B.gguf", TINY_STAND_IN)  # the GPU benchmark finds it under this name
    transformer = folder / "tiny.gguf"
    with patch.dict(shapes.SHAPES, tiny=TINY_TRANSFORMER):
        run_module("benchmarks.inputs.models", transformer)
    run_module("benchmarks.inputs.linux_corpus", data / "linux", corpora, *CORPUS_SIZE.split())

    options = [data, folder, "--ik", fake_ik, "--llama-server", tools / "llama-server"]
    options += ["--corpora", corpora, "--lookup-tools", tools, tools]
    run_published(parse_options(list(map(str, options))), stand_in, transformer)
    require_table("layers", run_module("benchmarks.costs.layers", transformer, "--passes", 2))
    rehearsal = [folder, "--built", libraries, "--rehearse", "--models", "4B", "--parts", "scaling"]
    require_table("gpu", run_module("benchmarks.gpu.__main__", *rehearsal))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    llama_server = shutil.which("llama-server")
    if not llama_server:
        sys.exit("llama.cpp's programs are not on the path. conda-forge's llama.cpp has them.")
    check_that_nothing_is_dead()
    with tempfile.TemporaryDirectory() as folder:
        # One thread is quickest for tiny models, and what is measured on them must not stay in the user's cache.
        os.environ |= {"PYTHON_CPU_COUNT": "1", "ECHODRAFT_CACHE": str(Path(folder, "cache"))}
        # Starting servers takes most of the time, so ours index no corpus, and only two peers are screened.
        with (
            patch.object(servers, "OUR_SERVER", (*servers.OUR_SERVER, "--no-general-corpus")),
            patch.object(embeddings, "SETTINGS", embeddings.SETTINGS[:1]),
            patch.object(race, "with_draft_model", lambda peer, model: f"--alias {model.stem}"),
            patch.object(heads, "SETTINGS", {name: heads.SETTINGS[name] for name in SCREENED}),
        ):
            run_all(Path(folder), Path(llama_server).parent)


if __name__ == "__main__":
    main()
