"""Typed functions of ggml, for which llama-cpp-python has no bindings. Pointers are integers."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from echodraft.backends.llama import api

_LIBRARIES = [api.LIBRARY]
if sys.platform == "win32":  # which does not search a library's dependencies
    _LIBRARIES += [ctypes.CDLL("ggml-base.dll"), ctypes.CDLL("ggml.dll")]


class GgufOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", c_void_p))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    function = next(library for library in _LIBRARIES if hasattr(library, name))[name]
    function.restype, function.argtypes = result, arguments
    return function


dev_count: Callable[[], int] = _bind("ggml_backend_dev_count", c_size_t)
dev_get: Callable[[int], int] = _bind("ggml_backend_dev_get", c_void_p, c_size_t)
dev_name: Callable[[int], bytes] = _bind("ggml_backend_dev_name", c_char_p, c_void_p)
dev_description: Callable[[int], bytes] = _bind("ggml_backend_dev_description", c_char_p, c_void_p)
dev_buffer_type: Callable[[int], int] = _bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
buft_name: Callable[[int], bytes] = _bind("ggml_backend_buft_name", c_char_p, c_void_p)
# It writes the free and the total bytes.
dev_memory: Callable[[int, c_size_t, c_size_t], None] = _bind(
    "ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t)
)

gguf_init_from_file: Callable[[bytes, GgufOptions], int | None] = _bind(
    "gguf_init_from_file", c_void_p, c_char_p, GgufOptions
)
gguf_free: Callable[[int | None], None] = _bind("gguf_free", None, c_void_p)
gguf_get_n_tensors: Callable[[int], int] = _bind("gguf_get_n_tensors", c_int64, c_void_p)
gguf_get_tensor_name: Callable[[int, int], bytes] = _bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
gguf_get_tensor_size: Callable[[int, int], int] = _bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
gguf_find_key: Callable[[int, bytes], int] = _bind("gguf_find_key", c_int64, c_void_p, c_char_p)
gguf_get_kv_type: Callable[[int, int], int] = _bind("gguf_get_kv_type", c_int, c_void_p, c_int64)
gguf_get_val_str: Callable[[int, int], bytes] = _bind("gguf_get_val_str", c_char_p, c_void_p, c_int64)
gguf_get_arr_type: Callable[[int, int], int] = _bind("gguf_get_arr_type", c_int, c_void_p, c_int64)
gguf_get_arr_n: Callable[[int, int], int] = _bind("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
gguf_get_arr_str: Callable[[int, int, int], bytes] = _bind("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
gguf_get_arr_int32: "Callable[[int, int], ctypes._Pointer[c_int32]]" = _bind(
    "gguf_get_arr_data", POINTER(c_int32), c_void_p, c_int64
)
