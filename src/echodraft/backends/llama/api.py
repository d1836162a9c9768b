"""llama-cpp-python's bindings of llama.h. To mypy they are all `Any`, so api.pyi declares those that we use."""

from echodraft.backends.llama.processor import check_processor

# Importing the package loads llama.cpp, which would die of an illegal instruction on a processor that is too old.
check_processor()

import llama_cpp  # noqa: E402
from llama_cpp.llama_cpp import *  # noqa: E402, F403

LIBRARY = llama_cpp.llama_cpp._lib
PACKAGE_FILE = llama_cpp.__file__
VERSION = llama_cpp.__version__
