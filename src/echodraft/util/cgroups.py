"""The memory limits of Linux's control groups, which containers and systemd's units set."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # in memory.stat: cached files, which the kernel drops to make room


# By the type of the mount. A group that passes memory.high is not killed, but it is slowed to a crawl.
_FILES = {
    "cgroup2": _Files(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def memory_left(process: Path = Path("/proc/self")) -> list[int]:
    """Return the bytes that are left under each limit on a process: its own group's, and those of the groups above."""
    with suppress(OSError, ValueError):
        return [left for folder, files in _groups(process) for left in _left_in(folder, files)]
    return []


def _groups(process: Path) -> Iterator[tuple[Path, _Files]]:
    paths = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(process / "mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or "memory" in options):
            # A container may mount only its own part of the tree, while the process names its group from the top.
            root, point, group = _unescape(fields[3]), _unescape(fields[4]), paths[kind]
            inside = group.is_relative_to(root) and ".." not in group.parts
            below = group.relative_to(root) if inside else PurePosixPath()
            yield from ((Path(point, each), _FILES[kind]) for each in (below, *below.parents))


def _left_in(folder: Path, files: _Files) -> list[int]:
    stat = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat"))}
    limits = [int(text) for name in files.limits if (text := _read(folder / name).strip()).isdigit()]
    if "hierarchical_memory_limit" in stat:  # version 1 tells of groups above the mount too
        limits.append(stat["hierarchical_memory_limit"])
    used = max(0, int(_read(folder / files.usage) or 0) - sum(stat.get(name, 0) for name in files.reclaimable))
    return [max(0, limit - used) for limit in limits]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
