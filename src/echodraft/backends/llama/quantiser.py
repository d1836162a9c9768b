"""The process that quantising.py starts. llama.cpp's log, with a line for each tensor, goes to standard error."""

import ctypes
import os
import sys

import gguf

from echodraft.backends.llama import api
from echodraft.util.machine import default_threads


def _log(level: int, text: bytes, data: object) -> None:
    os.write(2, text)


def main(source: str, target: str, quant: str) -> None:
    params = api.llama_model_quantize_default_params()
    params.ftype, params.nthread = gguf.LlamaFileType[f"MOSTLY_{quant}"], default_threads()
    log = api.llama_log_callback(_log)
    api.llama_log_set(log, None)
    sys.exit(api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(params)))
