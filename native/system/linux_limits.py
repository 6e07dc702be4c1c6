"""How much memory a Linux process can use, inside a container too."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from . import posix

# controller: (mount point, limit file, the line of memory.stat that cannot be reclaimed)
_CGROUP_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}
_MEMINFO_UNIT = 1024


def available_memory(root: Path = Path("/")) -> int:
    try:
        on_host = _field(root / "proc/meminfo", "MemAvailable:") * _MEMINFO_UNIT
    except (OSError, KeyError):
        return posix.available_memory()
    return max(0, min([on_host, *_cgroup_headrooms(root)]))


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controller, name = membership.split(":", 2)
        if controller not in _CGROUP_VERSIONS:
            continue
        mount, limit_file, used_line = _CGROUP_VERSIONS[controller]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / mount / level
            # A container sees only some levels, and a level without a limit says "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit = int((folder / limit_file).read_text())
                yield limit - _field(folder / "memory.stat", used_line)


def _field(path: Path, name: str) -> int:
    return int(dict(line.split()[:2] for line in path.read_text().splitlines())[name])
