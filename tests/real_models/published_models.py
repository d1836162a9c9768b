"""Real models as users get them: Hugging Face's checkpoints, through llama.cpp's converter and quantiser."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import snapshot_download
from llama_sources import llama_sources

from echodraft.util.paths import cache_folder
from random_models.shapes import requantise

CHECKPOINTS = {"SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
_CONVERTER = "convert_hf_to_gguf.py"


def gguf_of(name):
    """Make the file once, which takes minutes and about 15 GB for SmolLM3, and keep it."""
    folder = cache_folder() / "test-models"
    path = folder / f"{name}-Q4_K_M.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        if not path.exists():
            checkpoint = snapshot_download(
                CHECKPOINTS[name], allow_patterns=["*.json", "*.jinja", "*.safetensors", "merges.txt"]
            )
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                converted = _convert(checkpoint, Path(scratch))
                requantise(converted, Path(scratch, path.name), "Q4_K_M").replace(path)
    return path


def _convert(checkpoint, scratch):
    for name, text in llama_sources(rf"{_CONVERTER}|(conversion|gguf-py/gguf)/.*\.py").items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_bytes(text)
    converted = scratch / "bf16.gguf"
    # The converter needs a newer `gguf` than the one in this process.
    environment = os.environ | {"PYTHONPATH": str(scratch / "gguf-py")}
    command = [sys.executable, scratch / _CONVERTER, checkpoint, "--outtype", "bf16", "--outfile", converted]
    subprocess.run(command, env=environment, check=True)
    return converted
