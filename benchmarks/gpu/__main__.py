"""The figures for a GPU: pass costs, exactness, a race with llama-server, and our CPU kernels on more and more threads.

It builds llama.cpp from local files and writes its own stand-ins, so it needs no network. With the same folder, a run
that was interrupted goes on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

BUILDER = Path(__file__).parents[2] / "scripts/gpu_build.py"
PARTS = ("costs", "exactness", "race", "scaling")


def build(args: argparse.Namespace) -> Path:
    command = [sys.executable, BUILDER, args.gpu, args.folder, "--source", args.source, "--server"]
    subprocess.run([*command, *(["--quick"] if args.rehearse else [])], check=True)
    return args.folder / "build/bin"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the build, the stand-ins and results.json; about 30 GB")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--source", type=Path, help="the pinned llama-cpp-python's source, packed or not")
    given.add_argument("--built", type=Path, help="a folder that already has its libraries and llama-server")
    parser.add_argument("--gpu", choices=("cuda", "vulkan"), default="cuda")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", help="only these stand-ins")
    parser.add_argument("--rehearse", action="store_true", help="tiny models and short answers, for a software driver")
    args = parser.parse_args()
    started = time.perf_counter()
    libraries = (args.built or build(args)).absolute()
    print(f"llama.cpp is ready after {time.perf_counter() - started:.0f} s.", flush=True)
    # llama-cpp-python reads this as it is imported. Measurements of earlier runs must not steer this one.
    os.environ |= {"LLAMA_CPP_LIB_PATH": str(libraries), "ECHODRAFT_CACHE": str(args.folder.absolute() / "cache")}
    from benchmarks.gpu import costs, exactness, race, scaling
    from benchmarks.gpu.bench import Bench
    from benchmarks.harness.tables import print_table

    bench = Bench(args.folder, libraries / "llama-server", args.rehearse)
    record = args.folder / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    for name, part in zip(PARTS, (costs, exactness, race, scaling), strict=True):
        if name not in args.parts:
            continue
        measured = results.setdefault(name, {})
        for model in part.MODELS:
            if model not in measured and model in (args.models or [model]):
                measured[model] = part.measure(bench, model)
                record.write_text(json.dumps(results))
        print_table(f"{part.TITLE}, on {bench.machine()}:", *part.table(measured))
        print(f"\n{time.perf_counter() - started:.0f} s so far.", flush=True)


if __name__ == "__main__":
    main()
