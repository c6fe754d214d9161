"""The CPU quota of this process's Linux control groups, as set by `docker --cpus` or a Kubernetes CPU limit."""

import contextlib
import math
import os
from pathlib import Path


def _read_quota(directory: Path) -> float:
    """Return the cgroup's quota in cores, or infinity if it has none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):  # v2 writes "max" for no quota, and v1 writes -1
            quota, period = (int(field) for name in names for field in (directory / name).read_bytes().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def get_cpu_quota(root: Path = Path("/")) -> float:
    """Return the smallest quota, in cores, of this process's cgroups and their ancestors, or else infinity."""
    quota = math.inf
    with contextlib.suppress(OSError, ValueError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                cgroup = Path(path.lstrip("/"))
                quota = min(quota, *(_read_quota(mount / directory) for directory in (cgroup, *cgroup.parents)))
    return quota
