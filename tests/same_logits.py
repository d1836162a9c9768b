"""Small models of the common architectures, whose logits must have one hash on every platform.

Run as a program with a build folder, it compiles llama.cpp and our kernels for Arm, and checks the hash under QEMU.
"""

import hashlib
import math
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import tiny_families
from gguf import GGMLQuantizationType as Type
from llama_sources import llama_sources

from random_models.shapes import TransformerShape, write_model

# It changes only together with ARITHMETIC, in backends/llama/kernels.py.
HASH = "7e05ff5c9c0581e2328e0d365b0b9a14"
TOKENS = [3 + 37 * index % 256 for index in range(40)]

_LLAMA = TransformerShape("llama", 2, 256, 512, 4, 2, 64, 301)
_SHAPES = [
    _LLAMA,
    replace(_LLAMA, architecture="qwen3", head_size=128, kv_heads=1, tied=True),
    replace(_LLAMA, architecture="gemma2", tied=True, window=17, types=(Type.Q8_0, Type.Q8_0)),
    replace(_LLAMA, architecture="gemma3", tied=True, window=17, types=(Type.Q4_0, Type.Q8_0)),
    replace(_LLAMA, architecture="qwen3moe", feed_forward=256, experts=6, experts_used=3),
    TransformerShape("gpt-oss", 2, 96, 96, 8, 1, 64, 301, False, 20, 6, 2, (Type.Q8_0, Type.Q8_0), Type.MXFP4),
]
# Where a block has its scales, and values for them that keep the weights near those of a real model.
_SCALES = {
    Type.Q4_0: (0, np.float16([2**-6])),
    Type.Q8_0: (0, np.float16([2**-10])),
    Type.Q4_K: (0, np.float16([2**-12, 7.5 * 2**-12])),
    Type.Q6_K: (208, np.float16([2**-15])),
    Type.MXFP4: (0, np.uint8([122])),
}


def write_models(folder):
    paths = [write_model(folder / f"{shape.architecture}.gguf", shape) for shape in _SHAPES]
    for write in (tiny_families.qwen35, tiny_families.mamba2, tiny_families.alibi):
        paths.append(write(folder / f"{write.__name__}.gguf"))
    for path in paths:
        _fix_weights(path)
    return paths


def _fix_weights(path):
    """NumPy's normal numbers and ggml's quantiser may differ between platforms, so the weights come from a hash."""
    reader = gguf.GGUFReader(path, "r+")
    for tensor in reader.tensors:
        noise = np.frombuffer(hashlib.shake_128(tensor.name.encode()).digest(tensor.data.size), np.uint8)
        if tensor.tensor_type in _SCALES:
            at, scales = _SCALES[tensor.tensor_type]
            numbers = noise.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]).copy()
            numbers[:, at : at + scales.nbytes] = scales.view(np.uint8)
        elif "norm" in tensor.name:
            numbers = 0.75 + noise / 512
        elif tensor.name.endswith("ssm_a"):
            numbers = noise / -1024
        else:
            numbers = (noise / 64 - 2) / math.sqrt(tensor.data.shape[-1])
        tensor.data[...] = numbers.reshape(tensor.data.shape)
    reader.data.flush()


def hash_of(all_logits):
    assert all(np.isfinite(logits).all() and logits.std() > 0.1 for logits in all_logits)
    return hashlib.sha256(b"".join(logits.tobytes() for logits in all_logits)).hexdigest()[:32]


def _build_for_arm(build):
    sources = build / "llama.cpp"
    if not sources.exists():
        for name, data in llama_sources(r"CMakeLists\.txt|LICENSE|(cmake|ggml|include|src|vendor)/.*").items():
            (sources / name).parent.mkdir(parents=True, exist_ok=True)
            (sources / name).write_bytes(data)
    cmake = Path(sys.executable).with_name("cmake")
    subprocess.run([cmake, f"-DECHODRAFT_LLAMA_SOURCES={sources.resolve()}", "--log-level=ERROR", build], check=True)
    subprocess.run([cmake, "--build", build, "--target", "logits", "--parallel", "2"], check=True)


def main():
    build = Path(sys.argv[1])
    _build_for_arm(build)
    with tempfile.TemporaryDirectory() as folder:
        models = write_models(Path(folder))
        for processor, instruction_set in {"max": b"neon-i8mm", "neoverse-n1": b"neon"}.items():
            command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, build / "logits"]
            runs = [subprocess.run([*command, model, *map(str, TOKENS)], capture_output=True) for model in models]
            assert {(run.returncode, run.stderr) for run in runs} == {(0, instruction_set)}, runs[0].stderr
            found = hash_of([np.frombuffer(run.stdout, np.float32) for run in runs])
            assert found == HASH, f"{instruction_set} gives {found}"
            print(f"{instruction_set.decode()}: the logits of {len(models)} architectures have the stored hash.")


if __name__ == "__main__":
    main()
