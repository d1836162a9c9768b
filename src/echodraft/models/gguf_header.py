"""What a GGUF file holds, read by llama.cpp's own reader, which knows every tensor type that it can run."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from echodraft.models.llama_library import api, logged_errors
from echodraft.models.splits import parts_of

_STRING = 8  # GGUF's number for the type of a value


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


@dataclass(frozen=True)
class Header:
    architecture: str
    tensors: dict[str, int]  # the bytes of each, by name

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


def read_header(path: Path) -> Header:
    """A file that cannot be read gives an empty header. Loading it then says what is wrong."""
    architecture, tensors = "", {}
    for part in parts_of(path):
        with logged_errors():
            file = ctypes.c_void_p(_call("init_from_file", ctypes.c_void_p, bytes(part), _Options(True, None)))
        if not file:
            return Header("", {})
        key = ctypes.c_int64(_call("find_key", ctypes.c_int64, file, b"general.architecture"))
        if key.value >= 0 and _call("get_kv_type", ctypes.c_int, file, key) == _STRING:
            architecture = _call("get_val_str", ctypes.c_char_p, file, key).decode(errors="replace")
        for index in map(ctypes.c_int64, range(_call("get_n_tensors", ctypes.c_int64, file))):
            name = _call("get_tensor_name", ctypes.c_char_p, file, index).decode(errors="replace")
            tensors[name] = _call("get_tensor_size", ctypes.c_size_t, file, index)
        _call("free", None, file)
    return Header(architecture, tensors)


def _call(name: str, result: Any, *arguments: object) -> Any:
    function = api.llama_cpp._lib[f"gguf_{name}"]
    function.restype = result
    return function(*arguments)
