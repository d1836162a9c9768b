"""Our own CPU kernels: whether they can run here, and asking llama.cpp's next context to use them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from echodraft.backends.machine import free_memory
from echodraft.errors import EchodraftError
from echodraft.models.llama_library import api
from echodraft.progress import say_once

if TYPE_CHECKING:
    from echodraft._kernels import Request

_CHECKED_AGAINST = "0.3.38"  # csrc/kernels/hook.cpp mirrors its private structs
_SWITCH = "ECHODRAFT_ISA"
_MOST_OF_MEMORY = 0.85  # the rest is for the KV cache and the passes


def instruction_set() -> str | None:
    """Return the instruction set that our kernels will use. If they cannot run, say why, once, and return None."""
    return _checked(os.environ.get(_SWITCH, "").lower())


@cache
def _checked(forced: str) -> str | None:
    try:
        from echodraft import _kernels

        if api.__version__ != _CHECKED_AGAINST:
            raise RuntimeError(f"they need llama-cpp-python {_CHECKED_AGAINST}, and this is {api.__version__}")
        supported = _kernels.instruction_sets()
        if forced and forced not in supported:
            raise EchodraftError(f"{_SWITCH} is {forced!r}, but this processor runs only {', '.join(supported)}.")
        if not forced and supported == ["scalar"]:
            raise RuntimeError("this processor has neither AVX2 nor Arm's dot product")
        chosen = forced or supported[-1]
        if not _kernels.passes_self_test(chosen):
            raise RuntimeError(f"those for {chosen} failed their self-test")
        _kernels.install(api.llama_cpp._lib._handle)
    except (ImportError, RuntimeError) as error:
        cause = "they were not built for this platform" if isinstance(error, ImportError) else error
        say_once(f"Using llama.cpp's kernels in place of echodraft's: {cause}.")
        return None
    return chosen


def fits_packed(model_bytes: int) -> bool:
    """Packed weights take the place of the file's in memory, but the system cannot drop them and read them again."""
    if fits := model_bytes <= _MOST_OF_MEMORY * (free := free_memory()):
        return fits
    say_once(
        f"The model takes {model_bytes / 1e9:.1f} GB and {free / 1e9:.1f} GB of memory is free, "
        "so its weights stay mapped from the file, and llama.cpp's kernels multiply them."
    )
    return False


@contextmanager
def asking(chosen: str, *, packs: bool, insists: bool = False) -> Iterator["Request"]:
    """Give our kernels to the contexts that this thread makes meanwhile, and to no others."""
    from echodraft import _kernels

    request = _kernels.Request(chosen, packs, insists)
    _kernels.ask(request)
    try:
        yield request
    finally:
        _kernels.ask(None)
