"""Install the built wheel as a user would, with no extras and no caches of ours or the Hub's, and use it.

It runs once with the newest dependencies and once with the lowest that the wheel claims to work with. The development
environment shows neither: its extras hold some packages back and bring others in.

Usage: clean_install.py FOLDER, which has the wheels that `make dist` wrote. Nothing may be compiled.
"""

import os
import platform
import subprocess
import sys
import tempfile
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

from helpers import CODE, COPY_PROMPT, ROOT, SMALL_MODEL
from packaging.requirements import Requirement

PIP = (sys.executable, "-m", "pip")
USE = f"""
import helpers, httpx
result = helpers.report("generate", "-m", {SMALL_MODEL!r}, "-c", 512, "-n", 20, "--raw", "-p", {COPY_PROMPT!r})
assert len(result["text"]) > 20 and {CODE[22:]!r}.startswith(result["text"]), result
assert result["stats"]["accepted"] and result["kernels"].startswith("echodraft"), result
with helpers.serving("-m", {SMALL_MODEL!r}, "-c", 512) as server:
    wanted = {{"type": "json_schema", "json_schema": {{"name": "n", "schema": {{"enum": ["yes"]}}}}}}
    request = {{"messages": [{{"role": "user", "content": "Hi"}}], "response_format": wanted, "max_tokens": 30}}
    answer = httpx.post(server.url + "/v1/chat/completions", json=request, timeout=300, trust_env=False).json()
    assert answer["choices"][0]["message"]["content"].strip() == '"yes"', answer
"""
# Loading an engine would time hundreds of passes, which takes an emulator minutes.
ONE_PASS = f"""
from echodraft.backends.llama.kernels import Kernels, instruction_set
from echodraft.backends.llama.opening import open_llama
from echodraft.config.engine import EngineConfig
from echodraft.backends.base import Batch, BatchEntry
from echodraft.models.finding import find_gguf
assert instruction_set() == "avx2"
config = EngineConfig(model=find_gguf({SMALL_MODEL!r}), n_ctx=64, slots=1)
backends = [open_llama(config, kernels=Kernels(instruction_set=each)) for each in ("avx2", None)]
ours, stock = (each.forward(Batch([BatchEntry(0, [504, 3575], 1)])).logits[0] for each in backends)
assert ours.argmax() == stock.argmax()
"""


def lowest_versions(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        requirements = map(Requirement, message_from_bytes(archive.read(name)).get_all("Requires-Dist"))
    for requirement in requirements:
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            bounds = {bound.operator: bound.version for bound in requirement.specifier}
            assert "==" in bounds or bounds.keys() >= {">=", "<"}, f"{requirement} needs a lower and an upper bound"
            yield f"{requirement.name}=={bounds.get('==') or bounds['>=']}"


def on_older_processors(python, variables):
    """The wheels must run on a Haswell, and refuse what came before it."""
    answer = (
        python,
        "-m",
        "echodraft",
        "generate",
        "-m",
        SMALL_MODEL,
        "-c",
        "64",
        "-n",
        "1",
        "--no-draft",
        "--raw",
        "Hi",
    )
    options = {"env": variables, "capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
    old = subprocess.run(["qemu-x86_64", "-cpu", "SandyBridge", *answer], **options)
    assert old.returncode == 1 and "lacks AVX2" in old.stderr and "Traceback" not in old.stderr, old.stderr
    haswell = subprocess.run(["qemu-x86_64", "-cpu", "Haswell", python, "-c", ONE_PASS], **options)
    assert haswell.returncode == 0, haswell.stderr


def try_out(wheels, *pins):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        python = Path(folder, "bin", "python")
        install = ("install", "-q", "--no-compile", "--only-binary=:all:", f"--find-links={wheels}")
        subprocess.run([*PIP, "--python", python, *install, *wheels.glob("echodraft-*.whl"), *pins], check=True)
        variables = os.environ | {"ECHODRAFT_CACHE": f"{folder}/cache", "HF_HUB_CACHE": f"{folder}/hub"}
        subprocess.run([python, "-c", USE], cwd=ROOT / "tests", env=variables, check=True)
        if not pins and platform.machine() == "x86_64":
            on_older_processors(python, variables)


if __name__ == "__main__":
    (wheel,) = Path(sys.argv[1]).glob("echodraft-*.whl")
    for title, pins in (("newest", []), ("lowest", list(lowest_versions(wheel)))):
        try_out(wheel.parent, *pins)
        print(f"The wheels work with the {title} dependencies.", flush=True)
