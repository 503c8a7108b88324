"""How many threads this process can keep busy. In a container, XLA's pool may have many more."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that it may run on, or the time that Linux's control groups allow, if less."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 names no controller. A group is also bound by the quotas of those above it.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # no quota here
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                counts.append(math.ceil(int(quota) / int(period)) if int(quota) > 0 else None)
    return min(filter(None, counts), default=1)
