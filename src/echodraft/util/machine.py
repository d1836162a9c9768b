"""This machine's processors, threads and memory."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from echodraft.util.cgroups import core_quotas, memory_left

_SOFT_PAUSE = 1


def usable_cores() -> int:
    """Count the processors that this process may use, within its affinity and any container's quota.

    PYTHON_CPU_COUNT lowers the count, on the versions of Python that do not know that variable too.
    """
    import psutil

    limits = [_logical_cores(), *core_quotas()]
    with suppress(AttributeError):  # macOS has no affinity
        limits.append(len(psutil.Process().cpu_affinity() or ()))
    override = os.environ.get("PYTHON_CPU_COUNT", "")
    if override.isdecimal():
        limits.append(int(override))
    return max(1, min(limits))


def default_threads() -> int:
    """One thread a physical core: the kernels' threads wait for each other, so sharing a core slows them all.

    A process that is held to fewer processors than the machine has gets a thread for each.
    """
    usable = usable_cores()
    if usable < _logical_cores():
        return usable
    return min(_physical_cores() or usable, usable)


def _logical_cores() -> int:
    import psutil

    return psutil.cpu_count() or 1


@cache
def _physical_cores() -> int | None:
    import psutil

    return psutil.cpu_count(logical=False)


def free_memory() -> int:
    """Count the bytes that this process could take without swapping, within the limits of its container or service."""
    import psutil

    return min([psutil.virtual_memory().available, *memory_left()])


def dismiss_workers() -> None:
    """End the OpenMP threads that the calling thread started. They start again when it next runs a model.

    GNU OpenMP keeps a team for each thread that has used it. Once they outnumber the cores, even if all but one are
    idle, they sleep between kernels in place of spinning, which costs a small model a quarter of its speed.
    """
    with suppress(OSError, AttributeError):  # another system, or an older OpenMP
        # A wheel brings a copy under a name of its own.
        for library in set(re.findall(rb"/.*/libgomp[^/\n]*$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)):
            ctypes.CDLL(os.fsdecode(library), os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)


def processor_name() -> str:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        fields = {}
        for line in first.splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
        if "model name" in fields:
            return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return f"{platform.processor()} {platform.machine()}".strip()


def describe_machine(threads: int | None = None) -> str:
    return f"{processor_name()}, {threads or default_threads()} threads, {platform.system()}"
