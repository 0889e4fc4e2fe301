import math

import pytest

from lance_cuvs.backends.memory import Limits, free_host_memory
from lance_cuvs.runtime.control_groups import cpu_quota
from lance_cuvs.runtime.device import Device, usable_cores


def fill(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "limit_file", "usage", "free"),
    [
        ("0::/pod/app", "pod/memory.max", "", 2000),
        ("0::/pod/app", "pod/memory.max", f"anon {2 << 20}\nfile 999999\nshmem 1024\n", 951),
        ("0::/pod/app", "pod/memory.high", "", 2000),
        ("4:memory:/pod", "memory/memory.limit_in_bytes", "", 2000),
        ("4:memory:/pod", "memory/memory.limit_in_bytes", f"shmem 1\ntotal_rss {2 << 20}", 952),
    ],
)
def test_a_limit_less_its_processes_bounds_free_memory(
    tmp_path, membership, limit_file, usage, free
):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/status": "RssAnon:\t1000 kB\n",
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/app/memory.high": "max\n",
        f"sys/fs/cgroup/{limit_file}": f"{3000 << 10}\n",
        f"sys/fs/cgroup/{limit_file.partition('/')[0]}/memory.stat": usage,
    }
    assert free_host_memory(fill(tmp_path, files)) == free << 10


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000\n", "pod/cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_a_cpu_quota_is_found(tmp_path, membership, files, cores):
    fill(tmp_path / "sys/fs/cgroup", {"cpu,cpuacct/cpu.cfs_period_us": "100000\n", **files})
    assert cpu_quota(fill(tmp_path, {"proc/self/cgroup": membership})) == cores


@pytest.mark.parametrize(("quota", "cores"), [(0.1, 1), (2.5, 3), (500, 64), (math.inf, 64)])
def test_the_quota_bounds_the_threads(monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr("lance_cuvs.runtime.device._cpu_quota", lambda: quota)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("free", "limits", "may_grow", "shares"),
    [
        (100, {}, False, (4, 8)),
        (10, {}, False, (4, 4.5)),
        (4, {}, False, (1.7, 1.7)),
        (100, {}, True, (42.5, 42.5)),
        (100, {"host": 5 << 30}, True, (5, 80)),
        (100, {"device": (5 << 30) + (64 << 20)}, True, (80, 5)),
    ],
)
def test_unified_memory_is_one_pool_that_the_page_cache_does_not_shrink(
    monkeypatch, free, limits, may_grow, shares
):
    """In GiB. CUDA is not asked, which without a GPU would fail."""
    monkeypatch.setattr("lance_cuvs.backends.memory.free_host_memory", lambda: free << 30)
    spark = Device("GPU-1", 0, "GB10", unified_memory=True)
    allowed = Limits(**limits).budget(spark, may_grow=may_grow).allowed
    assert (allowed.host / 2**30, allowed.device / 2**30) == pytest.approx(shares)
