"""A container's limits, from Linux's control groups of either version."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float:
    """Return the tightest CPU quota of our control groups, in cores; infinity if there is none."""
    quotas = [math.inf]
    for folder in _folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def free_memory(least_used: int, root: Path = Path("/")) -> float:
    """Return the bytes left under the tightest memory limit, with at least `least_used` in use."""
    free = [math.inf]
    for folder in _folders(root, "memory"):
        used = 0
        with suppress(OSError):
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            names = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")
            used = sum(int(counts.get(name, 0)) for name in names)
        # Past `memory.high` nothing is killed, but a process is throttled almost to a halt.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                free.append(max(int((folder / name).read_text()) - max(used, least_used), 0))
    return min(free)


def _folders(root: Path, controller: str) -> list[Path]:
    """Return the folders of our own control groups, and of all their ancestors."""
    folders = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group, mount = Path(name.lstrip("/")), root / "sys/fs/cgroup" / controllers
                folders += [mount / each for each in (group, *group.parents)]
    return folders
