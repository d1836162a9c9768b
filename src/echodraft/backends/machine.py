"""Facts about this machine."""

import os
import platform
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Count the processors that this process may use, within any container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count


def default_threads() -> int:
    """One thread a physical core: the kernels' threads wait for each other, so sharing a core slows them all."""
    import psutil

    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def processor_name() -> str:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
        if "model name" in fields:
            return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return f"{platform.processor()} {platform.machine()}".strip()
