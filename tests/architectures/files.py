"""Write a tiny file with random weights for any architecture. llama.cpp itself says which tensors it wants."""

import ctypes
import re
from itertools import count, takewhile
from pathlib import Path

import gguf
import numpy as np

from architectures.hyperparameters import NOT_FOR_TEXT, settings_of
from echodraft.backends.llama import api
from echodraft.backends.llama.library import first_cause, logged_errors
from random_models.shapes import add_vocabulary, finish

_LIBRARY = api.LIBRARY
_TYPES = {"bool": "BOOL", "uint32": "UINT32", "int32": "INT32", "uint64": "UINT64", "float32": "FLOAT32"}
_UNSIZED = {int: np.uint32, float: np.float32}


class _TensorStart(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("buffer", ctypes.c_void_p), ("sizes", ctypes.c_int64 * 4))


class _ReadingOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


_OnTensor = ctypes.CFUNCTYPE(None, ctypes.POINTER(_TensorStart), ctypes.c_void_p)


def text_architectures() -> list[str]:
    name_of = _function("_Z15llama_arch_name8llm_arch", ctypes.c_char_p, ctypes.c_int)
    numbered = (name_of(number).decode() for number in count())
    known = takewhile(lambda name: "unknown" not in name, numbered)
    return sorted(name for name in known if name not in NOT_FOR_TEXT)


def write_architecture(path: Path, architecture: str) -> Path:
    finish(_writer(path, architecture))
    shapes = _wanted_tensors(path)
    writer = _writer(path, architecture)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        # This tensor is optional, but llama.cpp's graph crashes if the architecture has it.
        foreign = architecture == "rwkv6qwen2" and "time_mix_first" in name
        if not foreign and not _is_quantisation_scale(name, shapes):
            writer.add_tensor(name, _numbers(random, name, shape))
    finish(writer)
    return path


def _function(name: str, result: type | None, *arguments: type) -> ctypes._CFuncPtr:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _LIBRARY))


def _writer(path: Path, architecture: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    settings = settings_of(architecture)
    for key, value in settings.items():
        first = value[0] if isinstance(value, list) else value
        numbers = np.array(value, _UNSIZED.get(type(first)))
        kind = gguf.GGUFValueType[_TYPES[numbers.dtype.name]]
        kinds = (gguf.GGUFValueType.ARRAY, kind) if numbers.ndim else (kind,)
        writer.add_key_value(key if key.startswith("xielu") else f"{architecture}.{key}", numbers.tolist(), *kinds)
    add_vocabulary(writer, settings["vocab_size"])
    writer.add_token_type_count(2)
    return writer


def _wanted_tensors(settings_file: Path) -> dict[str, tuple[int, ...]]:
    """Have llama.cpp make a model from settings alone. It then asks us to fill every tensor, optional or not."""
    pointer = ctypes.c_void_p
    shapes = {}
    name_of = _function("ggml_get_name", ctypes.c_char_p, pointer)
    read = _function("gguf_init_from_file", pointer, ctypes.c_char_p, _ReadingOptions)
    make = _function("llama_model_init_from_user", pointer, pointer, _OnTensor, pointer, api.llama_model_params)

    @_OnTensor
    def note(tensor: ctypes._Pointer, _: int) -> None:
        sizes = list(tensor.contents.sizes)
        while len(sizes) > 1 and sizes[-1] == 1:
            sizes.pop()
        shapes[name_of(tensor).decode()] = tuple(reversed(sizes))

    with logged_errors() as errors:
        api.llama_backend_init()
        settings = read(bytes(settings_file), _ReadingOptions(True, None))
        model = make(settings, note, None, api.llama_model_default_params())
    _function("gguf_free", None, pointer)(settings)
    if not model:
        raise ValueError(first_cause(errors))
    api.llama_model_free(model)
    return shapes


def _is_quantisation_scale(name: str, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Any matrix may have these, but few files do, and they would put other ops in the graph."""
    stem, _, ending = name.rpartition(".")
    return ending in ("scale", "input_scale") and f"{stem}.weight" in shapes and not stem.endswith("ffn_gate_inp")


def _numbers(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    normal = random.standard_normal(shape, np.float32)
    if re.search(r"\.ssm_a(\.weight)?$", name):  # a state must decay, but slowly enough for a wrong one to show
        return -0.02 - np.abs(normal) / 16
    if name.endswith(".bias"):
        return normal / 8
    if len(shape) == 1 or "norm" in name:
        return 1 + normal / 8
    return normal if name == "token_embd.weight" else normal / shape[-1] ** 0.5
