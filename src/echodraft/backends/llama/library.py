"""Loading llama.cpp and its models, quietly and with errors that name the cause."""

import ctypes
import re
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from echodraft.backends.llama import api
from echodraft.util.errors import EchodraftError

LLAMA_CPP_VERSION = "0.3.38"  # of llama-cpp-python; csrc/kernels/ggml/hook.cpp mirrors its private structs
_LOG_LEVEL_ERROR = 4


@contextmanager
def logged_errors(log: list[str] | None = None) -> Iterator[deque[str]]:
    """Collect llama.cpp's error lines in place of printing its log, then silence it. `log` gets the other lines."""
    lines: deque[str] = deque(maxlen=8)

    def record(level: int, text: bytes, _: object) -> None:
        if level == _LOG_LEVEL_ERROR:
            lines.append(text.decode(errors="replace").strip())
        elif log is not None:
            log.append(text.decode(errors="replace"))

    callback = api.llama_log_callback(record)
    with _interrupts_deferred():
        api.llama_log_set(callback, None)
        try:
            yield lines
        finally:
            api.llama_log_set(_DISCARD, None)


def load_model(path: Path, params: api.llama_model_params, log: list[str] | None = None) -> api.llama_model_p:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise EchodraftError(f"Cannot read the model {path}: {error.strerror}.") from None
    if magic != b"GGUF":
        raise EchodraftError(f"{path} is not a GGUF model. Give a .gguf file, a model folder or a Hugging Face name.")
    with logged_errors(log) as errors:
        model = api.llama_model_load_from_file(bytes(path), params)
    device = re.search(r"unable to allocate (\S+) buffer", " ".join(errors))
    if not model and device:
        raise EchodraftError(
            f"{path} does not fit the free memory of {device[1]}. Leave out -ngl and --fit off, so that it is fitted, "
            "or raise --fit-target, or choose a smaller file."
        )
    if not model:
        raise EchodraftError(
            f"{path} is cut off, damaged or of a kind that this llama.cpp cannot run ({first_cause(errors)}). "
            f"Download it again, or choose another: echodraft runs what llama-cpp-python {LLAMA_CPP_VERSION} runs."
        )
    return model


def metadata(model: api.llama_model_p, key: str) -> str | None:
    value = ctypes.create_string_buffer(512)
    found = api.llama_model_meta_val_str(model, key.encode(), value, len(value)) >= 0
    return value.value.decode(errors="replace") if found else None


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
_DISCARD = ctypes.cast(api.llama_max_devices, api.llama_log_callback)  # type: ignore[arg-type]
