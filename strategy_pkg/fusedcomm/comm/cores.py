"""How many cores a set of ranks can really use."""

import math
import os
from collections.abc import Iterable
from pathlib import Path


def affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit on this process's cgroup and those above it, in cores."""
    quota = math.inf
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        for folder in (mount / part for part in _lineage(group)):
            version_1 = f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
            match (read(folder / "cpu.max") or version_1).split():
                case [limit, period] if limit.isdigit():
                    quota = min(quota, int(limit) / int(period))
    return quota


def usable_cores(affinities: Iterable[list[int]], quotas: Iterable[float]) -> float:
    return min(len(set().union(*affinities)), *quotas)


def _lineage(group: str) -> list[Path]:
    path = Path(group.lstrip("/"))
    return [path, *path.parents]


def read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
