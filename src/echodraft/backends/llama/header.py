"""What a GGUF file holds, read by llama.cpp's own reader, which knows every tensor type that it can run."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from echodraft.backends.llama.library import logged_errors, native_call
from echodraft.models.splits import parts_of

_INT32, _STRING, _ARRAY = 5, 8, 9  # GGUF's numbers for the types of values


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
        with _opened(part) as file:
            if not file:
                return Header("", {})
            architecture = architecture or str(_value(file, "general.architecture") or "")
            for index in map(ctypes.c_int64, range(_call("get_n_tensors", ctypes.c_int64, file))):
                name = _call("get_tensor_name", ctypes.c_char_p, file, index).decode(errors="replace")
                tensors[name] = _call("get_tensor_size", ctypes.c_size_t, file, index)
    return Header(architecture, tensors)


def read_values(path: Path, keys: Iterable[str]) -> list[Any]:
    """Return strings, lists of strings and lists of 32-bit integers, with None for a key that has none of those."""
    with _opened(path) as file:
        return [_value(file, key) if file else None for key in keys]


@contextmanager
def _opened(path: Path) -> Iterator[ctypes.c_void_p]:
    with logged_errors():
        file = ctypes.c_void_p(_call("init_from_file", ctypes.c_void_p, bytes(path), _Options(True, None)))
    try:
        yield file
    finally:
        _call("free", None, file)


def _value(file: ctypes.c_void_p, name: str) -> Any:
    key = ctypes.c_int64(_call("find_key", ctypes.c_int64, file, name.encode()))
    if (kind := _call("get_kv_type", ctypes.c_int, file, key) if key.value >= 0 else None) != _ARRAY:
        return _call("get_val_str", ctypes.c_char_p, file, key).decode(errors="replace") if kind == _STRING else None
    kind, count = _call("get_arr_type", ctypes.c_int, file, key), _call("get_arr_n", ctypes.c_size_t, file, key)
    if kind == _STRING:
        places = map(ctypes.c_size_t, range(count))
        return [_call("get_arr_str", ctypes.c_char_p, file, key, at).decode(errors="replace") for at in places]
    return _call("get_arr_data", ctypes.POINTER(ctypes.c_int32), file, key)[:count] if kind == _INT32 else None


def _call(name: str, result: Any, *arguments: object) -> Any:
    return native_call(f"gguf_{name}", result, *arguments)
