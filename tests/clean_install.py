"""Install the built wheel as a user would, with no extras and no caches of ours or the Hub's, and use it.

It runs once with the newest dependencies and once with the lowest that the wheel claims to work with. The development
environment shows neither: its extras hold some packages back and bring others in.

Usage: clean_install.py [FOLDER [OPTION...]]. A wheel of llama-cpp-python in the folder spares compiling it again, and
the options are for building our wheel.
"""

import os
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


def lowest_versions(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        requirements = map(Requirement, message_from_bytes(archive.read(name)).get_all("Requires-Dist"))
    for requirement in requirements:
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            bounds = {bound.operator: bound.version for bound in requirement.specifier}
            assert "==" in bounds or bounds.keys() >= {">=", "<"}, f"{requirement} needs a lower and an upper bound"
            yield f"{requirement.name}=={bounds.get('==') or bounds['>=']}"


def try_out(*requirements):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        python = Path(folder, "bin", "python")
        subprocess.run([*PIP, "--python", python, "install", "-q", "--no-compile", *requirements], check=True)
        caches = {"ECHODRAFT_CACHE": f"{folder}/cache", "HF_HUB_CACHE": f"{folder}/hub"}
        subprocess.run([python, "-c", USE], cwd=ROOT / "tests", env=os.environ | caches, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as built:
        subprocess.run([*PIP, "wheel", "-q", "--no-deps", "-w", built, *sys.argv[2:], ROOT], check=True)
        (wheel,) = Path(built).iterdir()
        for title, pins in (("newest", []), ("lowest", list(lowest_versions(wheel)))):
            try_out(wheel, *pins, *(f"--find-links={folder}" for folder in sys.argv[1:2]))
            print(f"The wheel works with the {title} dependencies.", flush=True)
