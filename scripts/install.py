"""Install echodraft into this Python, showing the progress of llama.cpp's build and leaving out its unused parts."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PIP = (sys.executable, "-m", "pip")
(LLAMA_VERSION,) = re.findall(r'"llama-cpp-python==([\d.]+)"', (ROOT / "pyproject.toml").read_text("utf-8"))
LLAMA = f"llama-cpp-python=={LLAMA_VERSION}"
LEAN = ("-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={ROOT.as_posix()}/scripts/lean_llama.cmake")


class Gpu(NamedTuple):
    option: str  # for CMake
    compiler: str
    toolkit: str


GPUS = {
    "cuda": Gpu("-DGGML_CUDA=ON", "nvcc", "NVIDIA's CUDA Toolkit"),
    "vulkan": Gpu("-DGGML_VULKAN=ON", "glslc", "the Vulkan SDK"),
}


def run_pip(title: str, *arguments: str, **variables: str) -> None:
    print(f"{title}...", flush=True)
    last_lines = deque[str](maxlen=60)
    tenths_shown = 0
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen([*PIP, *arguments, "--verbose"], env=os.environ | variables, **options) as pip:
        for line in pip.stdout:
            last_lines.append(line)
            if step := re.match(r"\s*\[(\d+)/(\d+)\] ", line):
                done, total = map(int, step.groups())
                tenths = 10 * done // total
                if tenths > tenths_shown:
                    tenths_shown = tenths
                    print(f"  compiled {done} of {total} files", flush=True)
    if pip.returncode:
        sys.exit(f"{''.join(last_lines)}\nThe install failed. It needs the network and a C++20 compiler.")


def build_llama(source: str, wheels: Path, *more: str) -> Path:
    """Compile llama-cpp-python into a wheel in the folder `wheels`, with `more` options for CMake."""
    flags = f"{shlex.join((*LEAN, *more))} {os.environ.get('CMAKE_ARGS', '')}"
    # pip's cache would hand this lean build to other projects.
    building = ("wheel", "--no-cache-dir", "--no-deps", "--wheel-dir", str(wheels), source)
    run_pip("Compiling llama.cpp, which takes minutes", *building, CMAKE_ARGS=flags)
    (wheel,) = wheels.glob(f"llama_cpp_python-{LLAMA_VERSION}-*.whl")
    return wheel


def install_llama(gpu: str | None) -> None:
    """Install the pinned llama-cpp-python. One that is here already stays, unless a build for a GPU is asked for."""
    if not gpu and any(found.version == LLAMA_VERSION for found in distributions(name="llama_cpp_python")):
        return
    if gpu and not shutil.which(GPUS[gpu].compiler):
        sys.exit(f"A build for {gpu} needs {GPUS[gpu].compiler} on the PATH. It comes with {GPUS[gpu].toolkit}.")
    with tempfile.TemporaryDirectory() as scratch:
        options = [GPUS[gpu].option] if gpu else []
        wheel = str(build_llama(LLAMA, Path(scratch), *options))
        run_pip("Installing llama.cpp", "install", "--force-reinstall", "--no-deps", wheel)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-llama", action="store_true", help="install llama.cpp alone")
    parser.add_argument("--gpu", choices=GPUS, help="build llama.cpp for a GPU. On a Mac, it has Metal without this")
    args = parser.parse_args()
    install_llama(args.gpu)
    if not args.only_llama:
        run_pip("Installing echodraft", "install", "--editable", str(ROOT))
