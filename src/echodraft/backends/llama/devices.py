"""The devices that this build of llama.cpp can use."""

import ctypes
from dataclasses import dataclass

from echodraft.backends.llama import api, ggml
from echodraft.backends.llama.library import logged_errors


@dataclass(frozen=True)
class Device:
    handle: int

    @property
    def name(self) -> str:
        return ggml.dev_name(self.handle).decode()

    @property
    def description(self) -> str:
        return ggml.dev_description(self.handle).decode(errors="replace").strip()

    @property
    def buffer_type(self) -> int:
        return ggml.dev_buffer_type(self.handle)

    @property
    def buffer_name(self) -> str:
        return ggml.buft_name(self.buffer_type).decode()

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with logged_errors():
            ggml.dev_memory(self.handle, free, total)
        return free.value


def has_gpu() -> bool:
    with logged_errors():  # the first call starts every back end, and each announces itself
        return api.llama_supports_gpu_offload()


def all_devices() -> list[Device]:
    """The CPU is one of them."""
    with logged_errors():
        count = ggml.dev_count()
    return [Device(ggml.dev_get(index)) for index in range(count)]
