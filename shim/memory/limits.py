"""How much memory, and how many CPUs and file descriptors, this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

# For a system that reports nothing.
_ASSUMED_BYTES = 4 << 30


def available_bytes(root: Path = Path("/")) -> int:
    """The least of the host's free memory and the room under each enclosing cgroup limit."""
    return min([_host_bytes(root), *_cgroup_room(root)])


def address_space_left() -> float:
    """The room under `ulimit -v`."""
    if os.name != "posix":
        return float("inf")
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return float("inf")
    return max(limit - (_table(Path("/proc/self/status")).get("VmSize:", 0) << 10), 0)


def descriptors_left() -> float:
    """The room under `ulimit -n`."""
    if os.name != "posix":
        return float("inf")
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return float("inf")
    try:
        return limit - len(os.listdir("/dev/fd"))
    except OSError:  # Listing them takes one too.
        return 0


def private_bytes() -> int:
    """What a fork of this process could come to copy. 0 if the system does not say."""
    return _table(Path("/proc/self/status")).get("RssAnon:", 0) << 10


def _host_bytes(root: Path) -> int:
    if kibibytes := _table(root / "proc/meminfo").get("MemAvailable:"):
        return kibibytes << 10
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, OSError, ValueError):
        return _ASSUMED_BYTES


def _cgroup_room(root: Path) -> Iterator[int]:
    versions = [
        ("", "memory.max", "memory.current", ""),
        # Past this one nothing is killed, but the job is slowed almost to a stop.
        ("", "memory.high", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ]
    for controller, limit, usage, prefix in versions:
        for folder in cgroup_folders(root, controller):
            with contextlib.suppress(OSError, ValueError):  # No such file, or the word "max".
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                # Usage counts the page cache, which the kernel gives up on demand.
                # Shared memory cannot be given up, and is on neither of these lists.
                stat = _table(folder / "memory.stat")
                cache = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
                yield max(room + cache, 0)


def local_ranks() -> int:
    """How many ranks share this host."""
    if told := _count("LOCAL_WORLD_SIZE") or _count("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return told
    return _slurm_tasks() if _slurm_tasks() > 1 else _most_local_ranks()


def _most_local_ranks() -> int:
    """Lightning's launcher gives the size of the whole job only. A host has a rank for each GPU."""
    if "LOCAL_RANK" not in os.environ:
        return 1
    world = _count("WORLD_SIZE")
    return max(min(world, torch.cuda.device_count() or world), _count("LOCAL_RANK") + 1)


def cpus(root: Path = Path("/")) -> int:
    """This rank's part of the CPUs that its affinity and every enclosing cgroup quota allow."""
    ranks, host = local_ranks(), os.cpu_count() or 1
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    # A mask may be the whole job's, or one that the launcher has cut out for this rank. Only Slurm
    # says which. Sharing it out again wastes CPUs in the second case, which is the lesser harm.
    share = own / ranks
    if ranks == _slurm_tasks():
        given = _count("SLURM_CPUS_PER_TASK") or (_count("SLURM_CPUS_ON_NODE") or host) / ranks
        share = max(share, min(own, given))
    return max(int(min([share, *(quota / ranks for quota in _cgroup_quotas(root))])), 1)


def _slurm_tasks() -> int:
    return _count("SLURM_NTASKS_PER_NODE")


def _count(variable: str) -> int:
    return int(value) if (value := os.environ.get(variable, "")).isdecimal() else 0


def _cgroup_quotas(root: Path) -> Iterator[float]:
    versions = [("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])]
    for controller, files in versions:
        for folder in cgroup_folders(root, controller):
            with contextlib.suppress(OSError, ValueError):  # No such file, or the word "max".
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors. Version 2's `controller` is the empty name."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _table(path: Path) -> dict[str, int]:
    rows = [line.split() for line in _lines(path)]
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
