"""Run a tiny random model of every text architecture in llama.cpp, and print which are exact.

Our logits must agree with those of llama.cpp's kernels. Where the back end says `exact`, whole, split, drafted,
restored, shared and branching passes must give the same bits, at one thread and at two. Elsewhere they may differ by
rounding. The exit status is 1 if any of that fails, or if an architecture cannot be built.

From the repository's root: PYTHONPATH=tests python -m architectures.sweep [NAME...]
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from helpers import ROOT

from architectures.files import text_architectures, write_architecture
from architectures.schedules import LENGTH, SCHEDULES, SLOTS, Schedule, Text, shared, whole
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from echodraft.util.errors import EchodraftError

ROUNDING = 0.02  # of the logits' deviation
# ggml looks GELU up in a table of 16-bit floats, where ours is computed. Over gemma3n's 22 layers, that comes to 0.023.
ROUNDING_OF_STOCK = {"gemma3n": 0.03}
MASKED = -1e30  # some models give certain tokens logits below this
TIMEOUT_S = 300  # for each architecture
BUILDING = "building"
REFUSALS = re.compile("not a causal language model|this llama.cpp cannot run(?=[.]$)")
# Kernels, slots, threads, and whether the slots share one KV cache.
SETTINGS = (("stock", SLOTS, 1, True), ("own", 1, 1, True), ("own", SLOTS, 1, False), ("own", SLOTS, 2, True))


@dataclass
class Result:
    stage: str = BUILDING  # what was last begun
    unbuilt: str = ""
    refusal: str = ""
    fallback_ops: list[str] = field(default_factory=list)
    rollback: str = ""
    one_slot: bool = False
    runs_trees: bool = False
    faults: list[str] = field(default_factory=list)

    def fail(self, cause: str) -> None:
        if self.stage == BUILDING:
            self.unbuilt = cause
        else:
            self.faults.append(f"{self.stage}: {cause}")

    def headings(self) -> Iterator[str]:
        yield from (f"FAULT in {fault}" for fault in self.faults)
        if self.unbuilt:
            yield f"NOT BUILT ({self.unbuilt})"
        elif self.refusal:
            yield f"Refused ({self.refusal})"
        elif self.fallback_ops:
            yield f"Not exact ({', '.join(self.fallback_ops)})"
        elif not self.faults:
            yield "Exact"
        if self.one_slot:
            yield "One slot only"
        if not (self.runs_trees or self.unbuilt or self.refusal or self.fallback_ops):
            yield "Exact, but chains only"
        if self.rollback == "Snapshots":
            yield "llama.cpp holds the recurrent state"


def difference(pieces: Iterable[tuple[np.ndarray, np.ndarray]], *, exact: bool, rounding: float = ROUNDING) -> str:
    """Say how rows of logits differ from the expected ones by more than they may, if they do."""
    pieces = list(pieces)
    found, expected = map(np.concatenate, zip(*pieces, strict=True))
    if np.isnan(found).any():
        return "logits that are NaN"
    if exact:
        rows = np.count_nonzero((found != expected).any(axis=1))
        return f"other bits in {rows} of {len(found)} rows" if rows else ""
    real = expected[0] > MASKED
    if ((found > MASKED) != real).any():
        return "rows that mask other tokens"
    errors = np.abs(found[:, real] - expected[:, real]).mean(axis=1) / expected[:, real].std()
    # At a near tie, rounding makes a row take another expert or attend to other cells, so a few rows may be far off.
    # Each piece has the same weight, or the long ones would hide the single rows after a rejection.
    pieces_errors = np.split(errors, np.cumsum([len(rows) for rows, _ in pieces[:-1]], dtype=int))
    error = np.quantile([np.quantile(each, 0.75) for each in pieces_errors], 0.8)
    return "" if error <= rounding else f"logits off by {error:.2g} of their deviation"


def examine(name: str, path: Path, result: Result) -> Iterator[str]:
    """Fill in the result. Yields the name of each stage before it starts."""

    def opened(kernels: str, slots: int = 1, threads: int = 1, shared_kv: bool = True) -> closing[LlamaBackend]:
        chosen = Kernels(instruction_set=instruction_set() if kernels == "own" else None, shared_kv=shared_kv)
        return closing(open_llama(EngineConfig(model=path, n_ctx=512, threads=threads, slots=slots), kernels=chosen))

    write_architecture(path, name)
    texts = {}
    for kernels in ("stock", "own"):
        yield f"a lone run on {kernels} kernels"
        with opened(kernels) as backend:
            tokens = np.random.default_rng(0).integers(3, 259, (2, LENGTH)).tolist()
            texts[kernels] = [Text(each, whole(backend, each)) for each in tokens]
            result.fallback_ops = list(backend.fallback_ops)
            result.runs_trees = backend.max_tree_rows > 0
            result.rollback = type(backend._rollback).__name__
    rounding = ROUNDING_OF_STOCK.get(name, ROUNDING)
    cause = difference([(texts["own"][0].logits, texts["stock"][0].logits)], exact=False, rounding=rounding)
    if cause:
        result.fail(f"against stock, {cause}")
    for kernels, slots, threads, shared_kv in SETTINGS:
        setting = f"{kernels} kernels (-np {slots}, -t {threads}{'' if shared_kv else ', separate caches'})"
        yield f"loading on {setting}"
        with opened(kernels, slots, threads, shared_kv) as backend:
            if kernels == "own" and shared_kv:  # as by default
                result.fallback_ops = sorted({*result.fallback_ops, *backend.fallback_ops})
            for schedule in SCHEDULES:
                yield f"{schedule.__name__} passes on {setting}"
                if cause := _run_schedule(schedule, backend, texts[kernels]):
                    result.fail(cause)
            if backend.slots < slots:
                yield f"passes that the back end would not share, on {setting}"
                result.one_slot = True
                backend.slots = slots
                if not _run_schedule(shared, backend, texts[kernels]):
                    result.fail("they are right, so it gave up its slots for nothing")
            if backend.exact and backend.context.hook.fallback_ops:
                late = ", ".join(sorted(backend.context.hook.fallback_ops))
                result.fail(f"called exact, but ran {late}")


def _run_schedule(schedule: Schedule, backend: LlamaBackend, texts: Sequence[Text]) -> str:
    for slot in range(backend.slots):
        backend.truncate(slot, 0)
    return difference(schedule(backend, texts), exact=backend.exact)


def _child(name: str, folder: Path, parent: Connection) -> None:
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["GGML_NO_BACKTRACE"] = "1"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(TIMEOUT_S)
    result = Result()
    try:
        for stage in examine(name, folder / "model.gguf", result):
            result.stage = stage
            parent.send(result)
    except Exception as error:
        refusal = REFUSALS.search(str(error))
        if refusal and isinstance(error, EchodraftError):
            result.refusal = refusal[0]
        else:
            result.fail(repr(error))
    parent.send(result)


def run_forked(name: str) -> Result:
    """Examine an architecture in a forked child, since llama.cpp ends the process where an assertion fails."""
    forking = multiprocessing.get_context("fork")
    result = Result()
    receiver, sender = forking.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        with sender:
            child = forking.Process(target=_child, args=(name, Path(folder), sender))
            child.start()
        try:
            while True:
                result = receiver.recv()
        except EOFError:
            child.join()
        if child.exitcode:
            last_line = Path(folder, "log").read_text(errors="replace").strip().rpartition("\n")[2]
            result.fail(f"ended with status {child.exitcode}: {last_line.rpartition('/src/')[2]}")
    return result


def run_in_new_process(names: Sequence[str]) -> dict[str, Result]:
    """The sweep forks, which is not safe in a process that has run OpenMP's threads."""
    command = [sys.executable, "-m", "architectures.sweep", "--json", *names]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT, env=environment)
    return {name: Result(**result) for name, result in json.loads(done.stdout).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures, as GGUF files name them; by default, all")
    parser.add_argument("--json", action="store_true", help="print each architecture's result")
    arguments = parser.parse_args()
    if not instruction_set():  # also runs the kernels' self-test once for all children
        sys.exit("echodraft's kernels do not run here.")
    names = arguments.names or text_architectures()
    results = {name: run_forked(name) for name in names}
    groups = defaultdict(list)
    for name, result in results.items():
        for heading in result.headings():
            groups[heading].append(name)
    if arguments.json:
        print(json.dumps({name: asdict(result) for name, result in results.items()}))
    else:
        print("\n".join(f"{heading}, {len(group)}: {' '.join(group)}" for heading, group in sorted(groups.items())))
    sys.exit(any(result.faults or result.unbuilt for result in results.values()))


if __name__ == "__main__":
    main()
