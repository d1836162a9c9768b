"""Typed functions of ggml, for which llama-cpp-python has no bindings. Pointers are integers."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from echodraft.backends.llama import api

F32, Q4_0 = 0, 2  # types
CPU_DEVICE = 0
_LIBRARIES = [api.LIBRARY]
if sys.platform == "win32":  # which does not search a library's dependencies
    _LIBRARIES += [ctypes.CDLL("ggml-base.dll"), ctypes.CDLL("ggml.dll")]


class GgufOptions(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class InitParams(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("quantised", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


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
gguf_get_tensor_type: Callable[[int, int], int] = _bind("gguf_get_tensor_type", c_int, c_void_p, c_int64)
gguf_get_tensor_offset: Callable[[int, int], int] = _bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
gguf_get_data_offset: Callable[[int], int] = _bind("gguf_get_data_offset", c_size_t, c_void_p)

type_traits: "Callable[[int], ctypes._Pointer[TypeTraits]]" = _bind("ggml_get_type_traits", POINTER(TypeTraits), c_int)
row_size: Callable[[int, int], int] = _bind("ggml_row_size", c_size_t, c_int, c_int64)
# It takes a type, floats, where to write, the first number, the rows, their width, and no importances.
quantize_chunk: Callable[[int, int, int, int, int, int, None], int] = _bind(
    "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
)

# Building a graph. An arena is a ggml_context.
init: Callable[[InitParams], int] = _bind("ggml_init", c_void_p, InitParams)
free: Callable[[int], None] = _bind("ggml_free", None, c_void_p)
tensor_overhead: Callable[[], int] = _bind("ggml_tensor_overhead", c_size_t)
graph_overhead: Callable[[int, bool], int] = _bind("ggml_graph_overhead_custom", c_size_t, c_size_t, c_bool)
new_graph: Callable[[int, int, bool], int] = _bind("ggml_new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
build_forward: Callable[[int, int], None] = _bind("ggml_build_forward_expand", None, c_void_p, c_void_p)
new_tensor_2d: Callable[[int, int, int, int], int] = _bind(
    "ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64
)
set_output: Callable[[int], None] = _bind("ggml_set_output", None, c_void_p)
_BinaryOp = Callable[[int, int, int], int]
add: _BinaryOp = _bind("ggml_add", c_void_p, c_void_p, c_void_p, c_void_p)
mul: _BinaryOp = _bind("ggml_mul", c_void_p, c_void_p, c_void_p, c_void_p)
mul_mat: _BinaryOp = _bind("ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
swiglu_split: _BinaryOp = _bind("ggml_swiglu_split", c_void_p, c_void_p, c_void_p, c_void_p)

# Running one.
dev_by_type: Callable[[int], int] = _bind("ggml_backend_dev_by_type", c_void_p, c_int)
dev_init: Callable[[int, None], int] = _bind("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
backend_free: Callable[[int], None] = _bind("ggml_backend_free", None, c_void_p)
alloc_tensors: Callable[[int, int], int | None] = _bind("ggml_backend_alloc_ctx_tensors", c_void_p, c_void_p, c_void_p)
buffer_set_usage: Callable[[int, int], None] = _bind("ggml_backend_buffer_set_usage", None, c_void_p, c_int)
buffer_free: Callable[[int], None] = _bind("ggml_backend_buffer_free", None, c_void_p)
_Copy = Callable[[int, int, int, int], None]  # a tensor, an address, an offset and a size
tensor_set: _Copy = _bind("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
tensor_get: _Copy = _bind("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
graph_compute: Callable[[int, int], int] = _bind("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)


def cpu_set_threads(backend: int, threads: int) -> None:
    """It is looked up when it is needed, since a build may load its CPU back end as a plugin."""
    _cpu_set_threads()(backend, threads)


@cache
def _cpu_set_threads() -> Any:
    return _bind("ggml_backend_cpu_set_n_threads", None, c_void_p, c_int)
