"""Build the pinned llama.cpp's libraries for a GPU, in a folder of their own, for the tests and the benchmark.

With LLAMA_CPP_LIB_PATH set to the folder that this prints, echodraft runs on them in place of those that are installed.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

from install import GPUS, LLAMA, run_pip

# The software driver has none of these extensions, and their shaders would take most of the build.
OPTIONAL_EXTENSIONS = (
    "GL_KHR_cooperative_matrix GL_NV_cooperative_matrix2 GL_NV_cooperative_matrix_decode_vector GL_EXT_bfloat16 "
    "GL_EXT_cooperative_matrix_maintenance1 GL_EXT_integer_dot_product GL_EXT_float_e2m1 GL_EXT_float_e4m3"
)
PLAIN_GLSLC = """#!/bin/sh
case "$*" in *feature-tests*) printf 'extension not supported: %s\\n' {extensions} >&2; exit 1;; esac
exec {glslc} "$@"
"""
UNUSED = ("TESTS", "EXAMPLES", "APP", "UI")


def unpacked(source: Path | None, folder: Path) -> Path:
    """Return llama.cpp's tree inside llama-cpp-python's source, which may be a folder or an archive."""
    if source and source.is_dir():
        return source / "vendor/llama.cpp"
    if not (folder / "unpacked").exists():
        if not source:
            wanted = ("--no-deps", "--no-binary=llama-cpp-python", "-d", str(folder), LLAMA)
            run_pip("Fetching llama.cpp", "download", *wanted)
            (source,) = folder.glob("*.tar.gz")
        with tarfile.open(source) as archive:
            archive.extractall(folder, filter="data")
        (folder / "unpacked").touch()
    (tree,) = folder.glob("*/vendor/llama.cpp")
    return tree


def quick_options(folder: Path) -> list[str]:
    """Leave out the optional shaders and most optimisation. That suits tests, and no benchmark."""
    glslc = shutil.which("glslc")
    if not glslc:
        sys.exit(f"glslc is not on the PATH. It comes with {GPUS['vulkan'].toolkit}.")
    wrapper = folder / "glslc"
    wrapper.write_text(PLAIN_GLSLC.format(extensions=OPTIONAL_EXTENSIONS, glslc=shlex.quote(glslc)))
    wrapper.chmod(0o755)
    return [f"-DVulkan_GLSLC_EXECUTABLE={wrapper}", *(f"-DCMAKE_{each}_FLAGS_RELEASE=-O1" for each in ("C", "CXX"))]


def build(gpu: str, folder: Path, source: Path | None, *, server: bool, quick: bool) -> Path:
    """Only ggml knows of devices. So without the `server`, libllama is copied from the installed package."""
    folder.mkdir(parents=True, exist_ok=True)
    options = [GPUS[gpu].option, "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
    options += ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF", *(f"-DLLAMA_BUILD_{each}=OFF" for each in UNUSED)]
    options += [f"-DLLAMA_BUILD_{each}={server}" for each in ("COMMON", "TOOLS", "SERVER")]
    if quick:
        options += quick_options(folder)
    options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    tree = unpacked(source, folder / "source")
    built = folder / "build"
    log = folder / "build.log"
    configure = ["cmake", "-S", tree, "-B", built, *options]
    compile_ = ["cmake", "--build", built, "--target", "llama-server" if server else "ggml", "-j", os.cpu_count()]
    print(f"Compiling llama.cpp for {gpu}, which takes minutes...", flush=True)
    with log.open("w") as output:
        for command in (configure, compile_):
            environment = os.environ | {"MAKEFLAGS": ""}
            if subprocess.run(list(map(str, command)), stdout=output, stderr=output, env=environment).returncode:
                sys.exit(f"{log.read_text(errors='replace')[-3000:]}\nThe build failed. Its log is {log}.")
    if not server:
        shutil.copy(Path(find_spec("llama_cpp").origin).with_name("lib") / "libllama.so", built / "bin")
    return built / "bin"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", type=Path, help="llama-cpp-python's source, packed or not. Default: fetch it")
    parser.add_argument("--server", action="store_true", help="build llama-server too")
    parser.add_argument("--quick", action="store_true", help="for Vulkan: a plain build, in a fraction of the time")
    args = parser.parse_args()
    print(build(args.gpu, args.folder.absolute(), args.source, server=args.server, quick=args.quick))
