"""Trying a file in a second process before this one loads it.

llama.cpp checks a file's metadata with hundreds of assertions, and one that fails ends the process. Only loading and
running the model shows whether one will.
"""

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from echodraft.backends.llama import api
from echodraft.backends.llama.tokenizer import LlamaTokenizer
from echodraft.models.identity import file_stamp
from echodraft.util.disk_cache import cache_get, cache_put
from echodraft.util.errors import EchodraftError

DAMAGED = "The file is damaged, or of a kind that this llama.cpp cannot run. Download it again, or choose another."
_KIND = "trial-1"
# The path is replaced before any import, since Python would otherwise look in the user's current folder.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from echodraft.backends.llama.trial import _child; _child()"
_STARTED, _PASSED, _REFUSED = b"trial: started", b"trial: passed", b"trial: refused"

Job = Callable[[], None]  # which can be pickled


class TrialResult(NamedTuple):
    """After an ordinary error, a job has neither passed nor crashed. The real load will report that error."""

    passed: bool = False
    crash: str | None = None


def try_vocabulary(path: Path) -> None:
    identity = repr((file_stamp(path), api.VERSION))
    check(path, partial(use_vocabulary, path, {}), identity, lambda: DAMAGED)


def use_vocabulary(path: Path, override_kv: Mapping[str, Any]) -> None:
    tokenizer = LlamaTokenizer(path, override_kv)
    tokenizer.decode(tokenizer.encode("Hello there", start=True))


def check(path: Path, job: Job, identity: str, advice: Callable[[], str]) -> None:
    """Raise an error if the job crashes. One that has passed is not run again under the same `identity`."""
    if cache_get(_KIND, identity):
        return
    outcome = run_apart(job)
    if outcome.crash:
        raise EchodraftError(f"llama.cpp crashes on {path} ({outcome.crash}). {advice()}")
    if outcome.passed:
        cache_put(_KIND, identity, True)


def run_apart(job: Job) -> TrialResult:
    """A program that embeds Python may have no interpreter to start. Its models load untried."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return TrialResult()
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            input=pickle.dumps(job),
            capture_output=True,
            env=os.environ | {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
    except OSError:
        return TrialResult()
    if _PASSED in done.stdout:
        return TrialResult(passed=True)
    if _REFUSED in done.stdout or _STARTED not in done.stdout:
        return TrialResult()
    return TrialResult(crash=_cause(done))


def _cause(done: "subprocess.CompletedProcess[bytes]") -> str:
    """Return the assertion that failed, without the folder in which llama.cpp was built."""
    if lines := done.stderr.decode(errors="replace").strip().splitlines():
        return re.sub(r"^.*[/\\](?=[\w.-]+:\d+: )", "", lines[-1]).strip()
    if done.returncode < 0:
        return signal.strsignal(-done.returncode) or f"signal {-done.returncode}"
    return f"status {done.returncode}"


def _child() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    job: Job = pickle.load(sys.stdin.buffer)
    os.write(1, _STARTED)
    outcome = _REFUSED
    with suppress(Exception):
        job()
        outcome = _PASSED
    os.write(1, outcome)
    os._exit(0)  # nothing here needs to be shut down
