"""The memory that a container or a batch job leaves this process, which /proc/meminfo ignores."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Version(NamedTuple):
    mount: str
    limit: str
    usage: str
    cached: tuple[str, ...]  # in memory.stat: files' pages, which the kernel takes back on demand


_VERSION_1 = _Version(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_VERSION_2 = _Version(
    "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")
)


def bytes_under_limits(root: Path = Path("/")) -> Iterator[int]:
    """The room in each control group that this process is in and that has a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version, group = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
        # A parent's limit binds too. In a container, the mount itself is often the only one there.
        for level in (group, *group.parents):
            folder = root / version.mount / level
            if (limit := _read(folder / version.limit).strip()).isdigit():
                yield max(0, int(limit) - _used(folder, version))


def _used(folder: Path, version: _Version) -> int:
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    cached = sum(int(stats.get(key, 0)) for key in version.cached)
    return max(0, int(_read(folder / version.usage) or 0) - cached)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
