"""Write to dist/ the wheels that PyPI lacks for this platform: echodraft's, and a portable one of llama-cpp-python.

The `dist` dependency group of pyproject.toml has the tools that this needs. Arguments go to `pip wheel` for echodraft.
"""

import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from install import LLAMA, LLAMA_VERSION, ROOT, build_llama, run_pip

DIST = ROOT / "dist"
X86 = platform.machine().lower() in ("x86_64", "amd64")
# Our kernels choose their instructions at run time. llama.cpp's cannot here, so they get those of a Haswell.
PORTABLE = (
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "F16C", "FMA") if X86),
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",  # a wheel holds no links, so each other name would be a copy
)
# backends/llama/processor.py looks for this tag, to refuse an older processor before llama.cpp is loaded.
BUILD_TAG = ("--build-number", "1avx2") if X86 else ()
# Where Debian's and Fedora's families keep the licence of libgomp, which auditwheel puts inside the wheel.
GCC_LICENCES = ("doc/libgomp1/copyright", "common-licenses/GPL-3", "licenses/libgcc/COPYING*")


def run_tool(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def only_match(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def licences(source: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the licences of the libraries that llama-cpp-python's wheel bundles. The wheel comes with only its own."""
    with tarfile.open(source) as archive:
        for member in archive:
            inside = member.name.partition("/vendor/llama.cpp/")[2]
            if member.isfile() and (inside == "LICENSE" or inside.startswith("licenses/")):
                yield f"llama.cpp-{Path(inside).name}", archive.extractfile(member).read()
    if sys.platform == "linux":
        found = []
        for pattern in GCC_LICENCES:
            found += Path("/usr/share").glob(pattern)
        if not found:
            sys.exit(f"libgomp's licence is in none of these places under /usr/share: {', '.join(GCC_LICENCES)}.")
        yield from ((f"libgomp-{path.name}", path.read_bytes()) for path in found)


def llama_wheel(scratch: Path) -> Path:
    run_pip("Fetching llama.cpp", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", str(scratch), LLAMA)
    source = only_match(scratch, "*.tar.gz")
    run_tool("wheel", "unpack", "--dest", scratch / "tree", build_llama(str(source), scratch / "built", *PORTABLE))
    tree = only_match(scratch / "tree", "*")
    dist_info = only_match(tree, "*.dist-info")
    for unused in set(tree.iterdir()) - {tree / "llama_cpp", dist_info}:  # headers, and the libraries once more
        shutil.rmtree(unused)
    for name, text in licences(source):
        (dist_info / "licenses" / name).write_bytes(text)
    run_tool("wheel", "pack", *BUILD_TAG, "--dest-dir", scratch, tree)
    return only_match(scratch, "*.whl")


def own_wheel(scratch: Path) -> Path:
    run_pip("Compiling echodraft", "wheel", "--no-deps", "--wheel-dir", str(scratch), *sys.argv[1:], str(ROOT))
    run_tool("abi3audit", "--strict", only_match(scratch, "*.whl"))
    return only_match(scratch, "*.whl")


def publish(wheel: Path) -> None:
    if sys.platform == "linux":
        run_tool("auditwheel", "repair", "--strip", "--wheel-dir", DIST, wheel)
    elif sys.platform == "win32":  # llama.cpp's libraries need Visual C++'s OpenMP, which Windows does not have
        run_tool("delvewheel", "repair", "--analyze-existing", "--ignore-existing", "--wheel-dir", DIST, wheel)
    else:
        shutil.copy(wheel, DIST)


if __name__ == "__main__":
    DIST.mkdir(exist_ok=True)
    for earlier in DIST.glob("echodraft-*.whl"):
        earlier.unlink()
    builds = [own_wheel]
    if not any(DIST.glob(f"llama_cpp_python-{LLAMA_VERSION}-*.whl")):  # its version is pinned
        builds.insert(0, llama_wheel)
    for build in builds:
        with tempfile.TemporaryDirectory() as folder:
            publish(build(Path(folder)))
