"""The limits on memory and processor time of Linux's control groups, as containers and systemd set them."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _MemoryFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # in memory.stat: cached files, which the kernel drops to make room


# By the type of the mount. A group that passes memory.high is not killed, but it is slowed to a crawl.
_MEMORY_FILES = {
    "cgroup2": _MemoryFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": _MemoryFiles(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def memory_left(process: Path = Path("/proc/self")) -> list[int]:
    """Return the bytes that are left under each limit on a process: its own group's, and those of the groups above."""
    left: list[int] = []
    with suppress(OSError, ValueError):
        for folder, version in _groups(process, "memory"):
            left += _left_in(folder, _MEMORY_FILES[version])
    return left


def core_quotas(process: Path = Path("/proc/self")) -> list[int]:
    """Return each quota of processor time on a process, in cores, rounded up."""
    quotas = []
    with suppress(OSError, ValueError):
        for folder, version in _groups(process, "cpu"):
            if version == "cgroup2":
                quota, _, period = _read(folder / "cpu.max").partition(" ")
            else:
                quota = _read(folder / "cpu.cfs_quota_us").strip()
                period = _read(folder / "cpu.cfs_period_us")
            if quota.isdigit():  # no limit is "max" or -1
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _groups(process: Path, controller: str) -> Iterator[tuple[Path, str]]:
    """Yield the folders of a process's own group and of those above it, each with the type of its mount."""
    group_by_version = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            group_by_version["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            group_by_version["cgroup"] = PurePosixPath(path)
    for line in _read(process / "mountinfo").splitlines():
        fields = line.split(" ")
        version = fields[-3]
        has_controller = version == "cgroup2" or controller in fields[-1].split(",")
        if version not in group_by_version or not has_controller:
            continue
        # A container may mount only its own part of the tree, while the process names its group from the top.
        root, mount_point = map(_unescape, fields[3:5])
        group = group_by_version[version]
        is_inside = group.is_relative_to(root) and ".." not in group.parts
        relative = group.relative_to(root) if is_inside else PurePosixPath()
        for each in (relative, *relative.parents):
            yield Path(mount_point, each), version


def _left_in(folder: Path, files: _MemoryFiles) -> list[int]:
    stat = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat"))}
    texts = [_read(folder / name).strip() for name in files.limits]
    limits = [int(text) for text in texts if text.isdigit()]
    if "hierarchical_memory_limit" in stat:  # version 1 tells of groups above the mount too
        limits.append(stat["hierarchical_memory_limit"])
    reclaimable = sum(stat.get(name, 0) for name in files.reclaimable)
    used = max(0, int(_read(folder / files.usage) or 0) - reclaimable)
    return [max(0, limit - used) for limit in limits]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
