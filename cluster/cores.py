"""How many cores this process may use. `python -m vitrail.cluster.cores` prints the number, for `ray start`."""

import math
import os
import sys
from pathlib import Path


def usable_cores() -> int:
    """Return the number of logical cores that this process may keep busy, which is at least 1.

    `os.cpu_count` counts the machine's. `taskset` and Slurm allow only some of them (the affinity), and Docker,
    Kubernetes and systemd allow only so much of their time (a control group's quota).
    """
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota())))


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the tightest quota, in cores, of this process's control group and those above it, or infinity."""
    if not membership.exists():
        return math.inf
    quota = math.inf
    for line in membership.read_text(errors="surrogateescape").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        top = root / "cpu" if controllers else root  # version 2 names no controller
        group = Path(name.lstrip("/"))
        # In a container the name may be the host's, and then the container's own group is mounted at the top.
        for level in (group, *group.parents):
            quota = min(quota, _own_quota(top / level))
    return quota


def _own_quota(group: Path) -> float:
    """Return the quota that is set on one control group's folder, or infinity."""
    try:
        if (group / "cpu.max").exists():
            allowed, period = (group / "cpu.max").read_text().split()
        else:
            allowed, period = ((group / f"cpu.cfs_{name}_us").read_text().strip() for name in ("quota", "period"))
    except OSError:
        return math.inf
    return math.inf if allowed in ("max", "-1") else int(allowed) / int(period)


if __name__ == "__main__":
    print(usable_cores())
