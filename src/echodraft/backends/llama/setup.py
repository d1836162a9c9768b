"""Naming what a measurement depends on, so that none outlives a change."""

import os
import platform
from pathlib import Path

from echodraft.backends.llama import api
from echodraft.backends.llama.devices import has_gpu
from echodraft.backends.llama.kernels import ARITHMETIC
from echodraft.config.engine import EngineConfig
from echodraft.config.model import ModelChanges, Placement
from echodraft.models.identity import file_stamp
from echodraft.util.machine import default_threads, processor_name


def describe_setup(config: EngineConfig, *more: object) -> str:
    """Name everything that could change a pass's speed or its rounding."""
    installed = Path(api.PACKAGE_FILE).stat().st_mtime_ns  # one version can be compiled in many ways
    gpu = has_gpu()
    build = (ARITHMETIC, api.VERSION, installed, api.llama_print_system_info(), gpu)
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "CUDA_VISIBLE")))
    threads = config.threads or default_threads()
    settings = (threads, Placement.of(config).changed(), ModelChanges.of(config).changed(), more)
    return repr((file_stamp(Path(config.model)), build, switches, platform.node(), processor_name(), settings))
