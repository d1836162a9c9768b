"""The devices that this build of llama.cpp can use."""

import ctypes
from dataclasses import dataclass

from echodraft.backends.llama.library import api, logged_errors, native_call


@dataclass(frozen=True)
class Device:
    handle: int

    @property
    def name(self) -> str:
        return self._text("name")

    @property
    def description(self) -> str:
        return self._text("description")

    @property
    def buffer_type(self) -> int:
        return int(native_call("ggml_backend_dev_buffer_type", ctypes.c_void_p, ctypes.c_void_p(self.handle)))

    @property
    def buffer_name(self) -> str:
        return str(native_call("ggml_backend_buft_name", ctypes.c_char_p, ctypes.c_void_p(self.buffer_type)).decode())

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with logged_errors():
            arguments = ctypes.c_void_p(self.handle), ctypes.byref(free), ctypes.byref(total)
            native_call("ggml_backend_dev_memory", None, *arguments)
        return free.value

    def _text(self, field: str) -> str:
        text: bytes = native_call(f"ggml_backend_dev_{field}", ctypes.c_char_p, ctypes.c_void_p(self.handle))
        return text.decode(errors="replace").strip()


def has_gpu() -> bool:
    with logged_errors():  # the first call starts every back end, and each announces itself
        return bool(api.llama_supports_gpu_offload())


def all_devices() -> list[Device]:
    """The CPU is one of them."""
    with logged_errors():
        count = native_call("ggml_backend_dev_count", ctypes.c_size_t)
    places = map(ctypes.c_size_t, range(count))
    return [Device(native_call("ggml_backend_dev_get", ctypes.c_void_p, place)) for place in places]
