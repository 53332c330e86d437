"""How much host memory is left, and where there is a real disk."""

import os
import re
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

# file system -> (limit file, usage file, memory.stat's inactive, active and unwritten page cache)
_CGROUPS = {
    "cgroup2": (
        "memory.max",
        "memory.current",
        ("inactive_file", "active_file", "file_dirty", "file_writeback"),
    ),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file", "total_dirty", "total_writeback"),
    ),
}


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))


def _memory_groups(process: Path) -> Iterator[tuple[str, Path]]:
    """The file system and the folder of the process's memory cgroup, and of each ancestor."""
    try:
        lines = (process / "cgroup").read_text().splitlines()
        mounts = (process / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    groups = {
        "cgroup" if controllers else "cgroup2": Path(group)
        for _, controllers, group in (line.split(":", 2) for line in lines)
        if not controllers or "memory" in controllers.split(",")
    }
    for fields in map(str.split, mounts):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind in groups and (kind == "cgroup2" or "memory" in options):
            # Both paths start at the namespace's root, so on Colab both can begin with "/..".
            group, root, mount = groups[kind], _unescaped(fields[3]), _unescaped(fields[4])
            below = group.relative_to(root if group.is_relative_to(root) else "/")
            inside = Path(*(part for part in below.parts if part != ".."))
            yield from ((kind, mount / ancestor) for ancestor in (inside, *inside.parents))


def _cgroup_room(process: Path) -> Iterator[int]:
    for kind, folder in _memory_groups(process):
        limit, usage, keys = _CGROUPS[kind]
        try:
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            inactive, active, *unwritten = (int(stat.get(key, 0)) for key in keys)
            cache = inactive + max(active - sum(unwritten), 0)
            yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache
        except (OSError, ValueError):  # no such group here, or a limit of "max"
            continue


def available_memory(process: Path = Path("/proc/self")) -> int:
    rooms = [int(psutil.virtual_memory().available), *_cgroup_room(process)]
    used = psutil.Process().memory_info()
    for kind, size in (
        (resource.RLIMIT_DATA, getattr(used, "data", 0)),
        (resource.RLIMIT_AS, used.vms),
    ):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            rooms.append(limit - size)
    return max(min(rooms), 0)


def is_in_memory(folder: Path) -> bool:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(m.mountpoint)
    ]
    # Of several mounts on one point the last is on top.
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return deepest is not None and deepest.fstype in ("tmpfs", "ramfs", "devtmpfs")


def default_spill_dir(output_dir: str | None) -> Path | None:
    """A folder on a real disk. The output folder is avoided, since it is often a network drive."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in map(Path, (tempfile.gettempdir(), "/var/tmp", cache)):
        is_output = output_dir is not None and folder.resolve() == Path(output_dir).resolve()
        usable = folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)
        if usable and not is_output and not is_in_memory(folder) and shutil.disk_usage(folder).free:
            return folder
    return None
