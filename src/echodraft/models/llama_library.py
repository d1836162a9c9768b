"""Loading llama.cpp and its models, quietly and with errors that name the cause."""

import ctypes
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp

from echodraft.errors import EchodraftError

api: Any = llama_cpp  # ctypes all the way down, so its annotations say little

LLAMA_CPP_VERSION = "0.3.38"  # of llama-cpp-python; csrc/kernels/hook.cpp mirrors its private structs
_LOG_LEVEL_ERROR = 4
_NO_DEVICES = (ctypes.c_void_p * 1)()


@contextmanager
def logged_errors() -> Iterator[deque[str]]:
    """Collect llama.cpp's error lines in place of printing its log, then silence it."""
    lines: deque[str] = deque(maxlen=8)

    def record(level: int, text: bytes, _: object) -> None:
        if level == _LOG_LEVEL_ERROR:
            lines.append(text.decode(errors="replace").strip())

    callback = api.llama_log_callback(record)
    with _interrupts_deferred():
        api.llama_log_set(callback, None)
        try:
            yield lines
        finally:
            api.llama_log_set(_DISCARD, None)


def load_model(
    path: Path, *, gpu_layers: int = -1, repack: bool = True, mtp: bool = False, vocabulary_only: bool = False
) -> Any:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise EchodraftError(f"Cannot read the model {path}: {error.strerror}.") from None
    if magic != b"GGUF":
        raise EchodraftError(f"{path} is not a GGUF model. Give a .gguf file, a model folder or a Hugging Face name.")
    params = api.llama_model_default_params()
    params.n_gpu_layers = gpu_layers
    if gpu_layers == 0:  # or llama.cpp would still send large passes to a GPU, which rounds differently
        params.devices = ctypes.addressof(_NO_DEVICES)
    params.use_extra_bufts = repack
    params.load_mtp = mtp
    params.vocab_only = vocabulary_only
    with logged_errors() as errors:
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), params)
    if not model:
        raise EchodraftError(
            f"{path} is cut off, damaged or of a kind that this llama.cpp cannot run ({first_cause(errors)}). "
            f"Download it again, or choose another: echodraft runs what llama-cpp-python {LLAMA_CPP_VERSION} runs."
        )
    return model


def uses_gpu(gpu_layers: int) -> bool:
    return gpu_layers != 0 and bool(api.llama_supports_gpu_offload())


def first_cause(errors: deque[str]) -> str:
    return errors[0].split(": ", 1)[-1] if errors else "llama.cpp gave no reason"


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back: raised inside a ctypes callback, it would be printed and then lost."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)


# A native function that ignores its arguments and does nothing, so that logging never re-enters Python: not during a
# pass, and not while the interpreter shuts down.
_DISCARD = ctypes.cast(api.llama_max_devices, api.llama_log_callback)
