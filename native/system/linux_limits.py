"""How much memory and how many cores a Linux process can use, inside a container too."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import posix

# By cgroup version: the files that hold a limit, and the lines of memory.stat that count what
# cannot be reclaimed. Shared memory is such, although the kernel counts it as page cache.
_MEMORY_LIMITS = {1: ("memory.limit_in_bytes",), 2: ("memory.max", "memory.high")}
_MEMORY_IN_USE = {1: ("total_rss", "total_shmem"), 2: ("anon", "shmem")}
# Together these hold the CPU time allowed in each period, then the period.
_CPU_QUOTA = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
_MEMINFO_UNIT = 1024
# A container sees only some levels of the tree, and a level without a limit says "max".
_NO_LIMIT = (OSError, ValueError)


def available_memory(root: Path = Path("/")) -> int:
    try:
        amounts = [int(_fields(root / "proc/meminfo")["MemAvailable:"]) * _MEMINFO_UNIT]
    except (OSError, KeyError):
        return posix.available_memory()
    for version, folder in _cgroups(root, "memory"):
        for name in _MEMORY_LIMITS[version]:
            with suppress(*_NO_LIMIT):
                limit, used = int((folder / name).read_text()), _fields(folder / "memory.stat")
                amounts.append(limit - sum(int(used.get(n, 0)) for n in _MEMORY_IN_USE[version]))
    return max(0, min(amounts))


def cpu_quota(root: Path = Path("/")) -> int | None:
    cores = []
    for version, folder in _cgroups(root, "cpu"):
        with suppress(*_NO_LIMIT):
            text = " ".join((folder / name).read_text() for name in _CPU_QUOTA[version])
            allowed, period = map(int, text.split())
            if allowed > 0:  # version 1 says -1 for no limit
                cores.append(math.ceil(allowed / period))
    return min(cores, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """Give the version and folder of this process's group, and of each group above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        # Version 2 has one tree. Version 1 mounts one for each list, such as "cpu,cpuacct".
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for mount in {controllers, controllers and controller}:
                for level in (group, *group.parents):
                    yield 1 if controllers else 2, root / "sys/fs/cgroup" / mount / level


def _fields(path: Path) -> dict[str, str]:
    return dict(line.split()[:2] for line in path.read_text().splitlines())
