"""Our own CPU kernels: whether they can run here, and giving them to llama.cpp's next context."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from echodraft.backends.llama import api
from echodraft.backends.llama.library import LLAMA_CPP_VERSION
from echodraft.config.engine import KV_TYPE, EngineConfig
from echodraft.util.errors import EchodraftError
from echodraft.util.machine import free_memory
from echodraft.util.progress import warn_once

if TYPE_CHECKING:
    from echodraft._kernels import KernelControl, PackedWeights

ARITHMETIC = 4  # raised whenever our kernels round differently, for saved prompts and verify's references
_SWITCH = "ECHODRAFT_ISA"
_MOST_OF_MEMORY = 0.85  # the rest is for the KV cache and the passes


@dataclass(frozen=True)
class Kernels:
    """The settings that decide which kernels run."""

    flash: bool | None = None  # None leaves it to llama.cpp
    kv_types: tuple[str, str] = (KV_TYPE, KV_TYPE)  # of keys and of values
    repack: bool = True
    shared_kv: bool = True  # one pool for all slots, so that drafts of unequal length still make one batch
    instruction_set: str | None = None  # of our own kernels; None for llama.cpp's
    padded: bool = False  # whether a GPU's passes will have one width. See backends/padding.py

    @property
    def repacks_in_llama(self) -> bool:
        """Our kernels pack the weights themselves, from the file's own rows."""
        return self.repack and not self.instruction_set

    def __str__(self) -> str:
        cache = f"{' and '.join(dict.fromkeys(self.kv_types))} KV cache"
        if self.instruction_set:
            return f"echodraft's for {self.instruction_set}, {cache}"
        flash = {None: "auto", True: "on", False: "off"}[self.flash]
        return f"stock, flash attention {flash}, {cache}, {'repacked' if self.repack else 'plain'} weights"


def gpu_kernels(config: EngineConfig) -> Kernels:
    """Ours run what stays on the CPU."""
    own = instruction_set() if config.kernels == "auto" else None
    padded = config.exact is not False
    flash = {"auto": None, "on": True, "off": False}[config.flash_attn]
    # In a cache that slots share, the order of cells, and so of sums, depends on other requests.
    return Kernels(flash, config.kv_types, shared_kv=not padded, instruction_set=own, padded=padded)


def instruction_set() -> str | None:
    """Return the instruction set that our kernels will use. If they cannot run, say why, once, and return None."""
    return _checked(os.environ.get(_SWITCH, "").lower())


@cache
def _checked(forced: str) -> str | None:
    try:
        from echodraft import _kernels

        if api.VERSION != LLAMA_CPP_VERSION:
            raise RuntimeError(f"they need llama-cpp-python {LLAMA_CPP_VERSION}, and this is {api.VERSION}")
        supported = _kernels.instruction_sets()
        if forced and forced not in supported:
            raise EchodraftError(f"{_SWITCH} is {forced!r}, but this processor runs only {', '.join(supported)}.")
        if not forced and supported == ["scalar"]:
            raise RuntimeError("this processor has neither AVX2 nor Arm's dot product")
        chosen = forced or supported[-1]
        _kernels.install(api.LIBRARY._handle)
        if not _kernels.passes_self_test(chosen):
            raise RuntimeError(f"those for {chosen} failed their self-test")
    except (ImportError, RuntimeError) as error:
        cause = "they were not built for this platform" if isinstance(error, ImportError) else error
        warn_once(f"Using llama.cpp's kernels in place of echodraft's: {cause}.")
        return None
    return chosen


def packed_weights(model_bytes: int) -> "PackedWeights | None":
    """Return a store for a model's packed weights, if they fit.

    They take the place of the file's in memory, but the system cannot drop them and read them again.
    """
    from echodraft import _kernels

    free = free_memory()
    if model_bytes <= _MOST_OF_MEMORY * free:
        return _kernels.PackedWeights()
    warn_once(
        f"The model takes {model_bytes / 1e9:.1f} GB and {free / 1e9:.1f} GB of memory is free, "
        "so its weights stay mapped from the file, which is slower."
    )
    return None


@contextmanager
def enabled_for_thread(
    chosen: str, *, keeps_packed: bool, weights: "PackedWeights | None" = None
) -> Iterator["KernelControl"]:
    """Give our kernels to the contexts that this thread makes meanwhile, and to no others."""
    from echodraft import _kernels

    control = _kernels.KernelControl(chosen, keeps_packed, weights)
    _kernels.enable_for_thread(control)
    try:
        yield control
    finally:
        _kernels.enable_for_thread(None)
