"""The memory that this process can still take before it is killed."""

from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of cgroups: the files of limits and of the usage, and the statistics' names.
_UNIFIED = ("memory.max", "memory.high"), "memory.current", "", "file_mapped"
_LEGACY = ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_", "total_mapped_file"


def free() -> tuple[int, str]:
    """The bytes, and whose they are."""
    rooms = [(psutil.virtual_memory().available, "the host")]
    rooms += [(room, "the container") for room in _container_rooms()]
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            rooms.append((limit - taken, "the process's ulimit"))
    return min(rooms)


def _container_rooms() -> Iterator[int]:
    """A group is bound by those above it. A container sees its own group as the root."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, prefix, mapped = _LEGACY if controllers else _UNIFIED
        own = Path(path.lstrip("/"))
        for group in (GROUPS / controllers / each for each in (own, *own.parents)):
            stats = dict(map(str.split, _text(group / "memory.stat").splitlines()))
            # The kernel drops the file cache before it kills. But mapped libraries are in use.
            cache = sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            cache = max(cache - int(stats.get(mapped, 0)), 0)
            for limit in filter(str.isdigit, (_text(group / name) for name in limits)):
                yield int(limit) - int(_text(group / usage) or 0) + cache


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
