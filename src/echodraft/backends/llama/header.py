"""What a GGUF file holds, read by llama.cpp's own reader, which knows every tensor type that it can run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from echodraft.backends.llama import ggml
from echodraft.backends.llama.library import logged_errors
from echodraft.models.identity import settled_version
from echodraft.models.splits import parts_of

_INT32, _STRING, _ARRAY = 5, 8, 9  # GGUF's numbers for the types of values


@dataclass(frozen=True)
class Header:
    architecture: str
    tensors: dict[str, int]  # the bytes of each, by name

    @property
    def weight_bytes(self) -> int:
        return sum(self.tensors.values())

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


class TensorPlace(NamedTuple):
    file: Path
    offset: int
    bytes: int
    type: int  # ggml's


class _Part(NamedTuple):
    architecture: str
    places: Mapping[str, TensorPlace]


def read_header(path: Path) -> Header:
    """A file that cannot be read gives an empty header. Loading it then says what is wrong."""
    architecture = ""
    tensors: dict[str, int] = {}
    for part in map(_part_at, parts_of(path)):
        if not part:
            return Header("", {})
        architecture = architecture or part.architecture
        tensors |= {name: place.bytes for name, place in part.places.items()}
    return Header(architecture, tensors)


def find_tensor(path: Path, name: str) -> TensorPlace | None:
    parts = map(_part_at, parts_of(path))
    return next((part.places[name] for part in parts if part and name in part.places), None)


def read_values(path: Path, keys: Iterable[str]) -> list[Any]:
    """Return strings, lists of strings and lists of 32-bit integers, with None for a key that has none of those."""
    with _opened(path) as file:
        return [_value(file, key) if file else None for key in keys]


def _part_at(path: Path) -> _Part | None:
    """A load asks about ten times, and llama.cpp's reader goes through the whole vocabulary each time."""
    version = settled_version(path)
    return _remembered_part(path, version) if version else _read_part(path)


@lru_cache(16)
def _remembered_part(path: Path, version: tuple[int, ...]) -> _Part | None:
    return _read_part(path)


def _read_part(path: Path) -> _Part | None:
    with _opened(path) as file:
        if not file:
            return None
        places = {}
        for index in range(ggml.gguf_get_n_tensors(file)):
            name = ggml.gguf_get_tensor_name(file, index).decode(errors="replace")
            offset = ggml.gguf_get_data_offset(file) + ggml.gguf_get_tensor_offset(file, index)
            size, type = ggml.gguf_get_tensor_size(file, index), ggml.gguf_get_tensor_type(file, index)
            places[name] = TensorPlace(path, offset, size, type)
        return _Part(str(_value(file, "general.architecture") or ""), places)


@contextmanager
def _opened(path: Path) -> Iterator[int | None]:
    with logged_errors():
        file = ggml.gguf_init_from_file(bytes(path), ggml.GgufOptions(no_alloc=True))
    try:
        yield file
    finally:
        ggml.gguf_free(file)


def _value(file: int, name: str) -> str | list[str] | list[int] | None:
    key = ggml.gguf_find_key(file, name.encode())
    kind = ggml.gguf_get_kv_type(file, key) if key >= 0 else None
    if kind == _STRING:
        return ggml.gguf_get_val_str(file, key).decode(errors="replace")
    if kind != _ARRAY:
        return None
    item_kind, count = ggml.gguf_get_arr_type(file, key), ggml.gguf_get_arr_n(file, key)
    if item_kind == _STRING:
        return [ggml.gguf_get_arr_str(file, key, index).decode(errors="replace") for index in range(count)]
    return ggml.gguf_get_arr_int32(file, key)[:count] if item_kind == _INT32 else None
