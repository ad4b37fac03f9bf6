"""How much memory, and how many CPUs and file descriptors, this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

# This much memory is taken to be available on a system that reports nothing.
_ASSUMED_BYTES = 4 << 30


def available_bytes(root: Path = Path("/")) -> int:
    """Return the least of the host's free memory and the room under each enclosing cgroup limit."""
    return min([_host_bytes(root), *_cgroup_room(root)])


def _soft_limit(name: str) -> float:
    """Return this process's limit on the resource of that name, which may be infinite."""
    if os.name != "posix":
        return math.inf
    import resource

    limit, _ = resource.getrlimit(getattr(resource, name))
    return math.inf if limit == resource.RLIM_INFINITY else limit


def address_space_left() -> float:
    """Return how many more bytes this process may map under `ulimit -v`."""
    limit = _soft_limit("RLIMIT_AS")
    if limit == math.inf:
        return limit
    return max(limit - _status_bytes("VmSize:"), 0)


def descriptors_left() -> float:
    """Return how many more file descriptors this process may open under `ulimit -n`."""
    limit = _soft_limit("RLIMIT_NOFILE")
    if limit == math.inf:
        return limit
    try:
        return limit - len(os.listdir("/dev/fd"))
    except OSError:  # Listing the descriptors needs a free descriptor too.
        return 0


def private_bytes() -> int:
    """Return how much memory a fork of this process could come to copy, or 0 if that is unknown."""
    return _status_bytes("RssAnon:")


def _status_bytes(label: str) -> int:
    """Return one of the sizes in /proc/self/status, or 0 if it is not there."""
    kibibytes = _read_table(Path("/proc/self/status")).get(label, 0)
    return kibibytes << 10


def _host_bytes(root: Path) -> int:
    if kibibytes := _read_table(root / "proc/meminfo").get("MemAvailable:"):
        return kibibytes << 10
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, OSError, ValueError):
        return _ASSUMED_BYTES


def _cgroup_room(root: Path) -> Iterator[int]:
    """Yield the bytes that are left under each memory limit of the enclosing cgroups."""
    # Each row has a controller, its files for the limit and the usage, and the prefix of the names
    # in its memory.stat. The first two are for cgroups version 2, and the last is for version 1.
    kinds_of_limit = [
        ("", "memory.max", "memory.current", ""),
        # Past memory.high nothing is killed, but the job is slowed almost to a stop.
        ("", "memory.high", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ]
    for controller, limit_file, usage_file, prefix in kinds_of_limit:
        for folder in cgroup_folders(root, controller):
            # A file may be missing, or may hold the word "max", which means that there is no limit.
            with contextlib.suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                # The usage includes the page cache, which the kernel gives up on demand. Shared
                # memory cannot be given up, and is counted in neither of these two figures.
                stat = _read_table(folder / "memory.stat")
                active = stat.get(f"{prefix}active_file", 0)
                inactive = stat.get(f"{prefix}inactive_file", 0)
                yield max(limit - usage + active + inactive, 0)


def local_ranks() -> int:
    """Return how many ranks share this host."""
    from_launcher = _env_count("LOCAL_WORLD_SIZE") or _env_count("OMPI_COMM_WORLD_LOCAL_SIZE")
    if from_launcher:
        return from_launcher
    if _slurm_tasks() > 1:
        return _slurm_tasks()
    return _estimate_local_ranks()


def _estimate_local_ranks() -> int:
    """Estimate the ranks on this host, assuming that it has at most one for each GPU.

    This is for Lightning's launcher, which gives only the size of the whole job.
    """
    if "LOCAL_RANK" not in os.environ:
        return 1
    world_size = _env_count("WORLD_SIZE")
    gpus = torch.cuda.device_count()
    estimate = min(world_size, gpus) if gpus else world_size
    return max(estimate, _env_count("LOCAL_RANK") + 1)


def cpus(root: Path = Path("/")) -> int:
    """Return this rank's part of the CPUs that its affinity and the cgroups' quotas allow."""
    ranks = local_ranks()
    host_cpus = os.cpu_count() or 1
    in_mask = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host_cpus
    # The affinity mask may be the whole job's, or one that the launcher has cut out for this rank.
    # Only Slurm says which. Dividing the mask among the ranks wastes CPUs in the second case, which
    # does less harm than oversubscribing them in the first.
    share = in_mask / ranks
    if ranks == _slurm_tasks():
        node_cpus = _env_count("SLURM_CPUS_ON_NODE") or host_cpus
        task_cpus = _env_count("SLURM_CPUS_PER_TASK") or node_cpus / ranks
        share = max(share, min(in_mask, task_cpus))
    for quota in _cgroup_quotas(root):
        share = min(share, quota / ranks)
    return max(int(share), 1)


def _slurm_tasks() -> int:
    return _env_count("SLURM_NTASKS_PER_NODE")


def _env_count(variable: str) -> int:
    """Return the value of an environment variable, or 0 if it is not a whole number."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota of each enclosing cgroup that has one, as a number of CPUs."""
    versions = [("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])]
    for controller, files in versions:
        for folder in cgroup_folders(root, controller):
            # A file may be missing, or may hold the word "max", which means that there is no quota.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors.

    For cgroups version 2, `controller` is the empty string.
    """
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            innermost = Path(path.lstrip("/"))
            for folder in (innermost, *innermost.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read_table(path: Path) -> dict[str, int]:
    """Read a file whose lines each start with a name and a number. Other lines are ignored."""
    rows = [line.split() for line in _read_lines(path)]
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
