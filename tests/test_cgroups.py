"""Free memory and cores under the limits of containers and services."""

import psutil
import pytest

from echodraft.util import machine
from echodraft.util.cgroups import core_quotas, memory_left

V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
UNLIMITED = 9223372036854771712
V1_CPU = "cgroup cgroup rw,cpu,cpuacct"


def write_groups(folder, groups, root, mount, controller, files):
    for name, value in files.items():
        path = folder / "c group" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(f"{controller}.{path.name}").write_text(f"{value}\n")
    (folder / "cgroup").write_text(groups)
    lines = ["1 0 8:1 / / rw - ext4 /dev/a rw", rf"2 1 0:2 {root} {folder}/c\040group rw shared:4 - {mount}"]
    (folder / "mountinfo").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("groups", "root", "mount", "files", "left"),
    [
        ("0::/", "/", V2, {"max": 1000, "current": 700, "stat": "file 600\nactive_file 100\ninactive_file 200"}, 600),
        ("0::/a/b", "/", V2, {"a/b/max": "max", "a/b/current": 10, "a/max": 900, "a/current": 400}, 500),
        ("0::/a.slice/b", "/", V2, {"a.slice/b/max": 900, "a.slice/b/high": 300, "a.slice/b/current": 100}, 200),
        ("0::/", "/", V2, {"high": 300, "current": 400}, 0),
        ("0::/a", "/", V2, {"a/max": "max", "a/current": 5}, None),
        ("4:memory:/a\n0::/", "/", V1, {"a/limit_in_bytes": 800, "a/usage_in_bytes": 300}, 500),
        ("4:memory:/docker/x", "/docker/x", V1, {"limit_in_bytes": 800, "usage_in_bytes": 300}, 500),
        (
            "4:cpu,memory:/elsewhere",
            "/docker/x",
            V1,
            {
                "limit_in_bytes": UNLIMITED,
                "usage_in_bytes": 300,
                "stat": "hierarchical_memory_limit 700\ntotal_inactive_file 100\ntotal_shmem 50",
            },
            500,
        ),
    ],
    ids=["container", "slice", "systemd", "over", "unlimited", "v1", "v1 container", "v1 above the mount"],
)
def test_what_is_left_under_the_tightest_limit(tmp_path, groups, root, mount, files, left):
    write_groups(tmp_path, groups, root, mount, "memory", files)
    assert min(memory_left(tmp_path), default=None) == left


def test_free_memory_obeys_a_limit_and_needs_none(tmp_path, monkeypatch):
    assert memory_left(tmp_path) == []
    monkeypatch.setattr(machine, "memory_left", lambda: [UNLIMITED, 1000])
    assert machine.free_memory() == 1000


@pytest.mark.parametrize(
    ("groups", "mount", "files", "quotas"),
    [
        ("0::/", V2, {"max": "150000 100000"}, [2]),
        ("0::/a/b", V2, {"a/b/max": "max 100000", "a/max": "50000 100000"}, [1]),
        ("0::/", V2, {}, []),
        ("3:cpu,cpuacct:/a", V1_CPU, {"a/cfs_quota_us": 300000, "a/cfs_period_us": 100000}, [3]),
        ("3:cpu,cpuacct:/", V1_CPU, {"cfs_quota_us": -1, "cfs_period_us": 100000}, []),
    ],
    ids=["container", "slice", "no controller", "v1", "v1 unlimited"],
)
def test_quotas_of_processor_time(tmp_path, groups, mount, files, quotas):
    write_groups(tmp_path, groups, "/", mount, "cpu", files)
    assert core_quotas(tmp_path) == quotas


@pytest.mark.parametrize(
    ("affinity", "quotas", "variable", "physical", "usable", "threads"),
    [
        (16, [], "", 8, 16, 8),
        (16, [], "default", None, 16, 16),
        (16, [32], "64", 8, 16, 8),
        (6, [], "", 8, 6, 6),
        (6, [4, 3], "", 8, 3, 3),
        (16, [], "1", 8, 1, 1),
    ],
)
def test_cores_obey_the_tightest_limit(monkeypatch, affinity, quotas, variable, physical, usable, threads):
    monkeypatch.setattr(machine, "_logical_cores", lambda: 16)
    monkeypatch.setattr(machine, "_physical_cores", lambda: physical)
    monkeypatch.setattr(machine, "core_quotas", lambda: quotas)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(affinity)), raising=False)
    monkeypatch.setenv("PYTHON_CPU_COUNT", variable)
    assert (machine.usable_cores(), machine.default_threads()) == (usable, threads)
