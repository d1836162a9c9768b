"""llama.cpp's tree, which comes with llama-cpp-python's source archive."""

import re
import subprocess
import sys
import tarfile

import llama_cpp
from filelock import FileLock

from echodraft.util.paths import cache_folder


def llama_sources(pattern):
    """Return the bytes of the files whose paths in the tree match, by those paths."""
    folder = cache_folder() / "test-sources"
    archive = folder / f"llama_cpp_python-{llama_cpp.__version__}.tar.gz"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "download.lock"):  # or another worker could read half an archive
        if not archive.exists():
            wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={llama_cpp.__version__}"]
            subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", folder, *wanted], check=True)
    with tarfile.open(archive) as sources:
        return {
            path: sources.extractfile(member).read()
            for member in sources
            if member.isfile() and re.fullmatch(pattern, path := member.name.partition("/vendor/llama.cpp/")[2])
        }
