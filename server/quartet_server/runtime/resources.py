"""How much memory and how many cores the pod may use, and how much memory it uses now."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from quartet_server.contract.settings import CPU_LIMIT_VARIABLE, MEMORY_LIMIT_VARIABLE

CGROUP = Path("/sys/fs/cgroup")
SHARED_REFRESH_SECONDS = 2
"""How long a measure of a process's share of mapped files is reused. It is slow to take and slow to change."""
LIMIT_TOLERANCE_BYTES = 1 << 20
"""A cgroup's limit is rounded to pages, so it is taken to be the container's if it is this close."""
MOST_THREADS = 32  # past this, a step's tasks are too small to share


def _limits_in_files(*files: Path) -> list[int]:
    """The positive numbers in those of the files that exist. "max" and -1 both mean no limit."""
    words: list[str] = []
    for file in files:
        with contextlib.suppress(OSError):
            words += file.read_text().split()
    return [int(word) for word in words if word.isdigit() and int(word) > 0]


def _limit_in_variable(environment: Mapping[str, str], name: str) -> list[int]:
    """The limit in this variable as a list of one, or an empty list if it holds no positive number."""
    value = environment.get(name, "")
    return [int(value)] if value.isdigit() and int(value) > 0 else []


def _cgroup_memory_limits(cgroup: Path) -> list[int]:
    return _limits_in_files(cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")


def memory_budget(cgroup: Path = CGROUP, environment: Mapping[str, str] = os.environ) -> int:
    """The most that the pod could use: the least of the machine's memory, the cgroup's limit and the container's."""
    given = _limit_in_variable(environment, MEMORY_LIMIT_VARIABLE)
    return min([psutil.virtual_memory().total, *_cgroup_memory_limits(cgroup), *given])


def thread_count(cgroup: Path = CGROUP, environment: Mapping[str, str] = os.environ) -> int:
    """How many threads the pod should compute on: the least of its cores, its CPU quota and `MOST_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores, MOST_THREADS, *_limit_in_variable(environment, CPU_LIMIT_VARIABLE)]
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        numbers = _limits_in_files(*(cgroup / file for file in files))
        if len(numbers) == 2:
            quota, period = numbers
            limits.append(math.ceil(quota / period))
    return min(limits)


def own_cgroup(
    cgroup: Path = CGROUP, environment: Mapping[str, str] = os.environ, pid: int | None = None
) -> Path | None:
    """The cgroup's folder, if it holds this container and nothing else.

    A machine's or a node's cgroup has another limit than the container was given, or none.
    """
    if (pid or os.getpid()) != 1:  # this process is not a container's first, and may share it with other pods
        return None
    given = _limit_in_variable(environment, MEMORY_LIMIT_VARIABLE)
    for folder, limit_file in ((cgroup, "memory.max"), (cgroup / "memory", "memory.limit_in_bytes")):
        limits = _limits_in_files(folder / limit_file)
        if limits and given and abs(limits[0] - given[0]) < LIMIT_TOLERANCE_BYTES:
            with contextlib.suppress(OSError):
                members = (folder / "cgroup.procs").read_text().split()
                if "1" in members and "0" not in members:  # 0 stands for a process outside this container
                    return folder
    return None


def cgroup_used(folder: Path) -> int:
    """The bytes that a cgroup uses.

    Files count only as far as they are mapped, or are in a tmpfs. The rest of the page cache gives way when needed.
    """
    stat = _parse_counters((folder / "memory.stat").read_text())
    is_v2 = "anon" in stat
    names = ("anon", "shmem", "file_mapped") if is_v2 else ("total_rss", "total_shmem", "total_mapped_file")
    return sum(stat.get(name, 0) for name in names)


def _parse_counters(text: str) -> dict[str, int]:
    """Reads the kernel's lines of the forms "name 12" and "Name: 12 kB"."""
    rows = (line.split() for line in text.splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


class _SharedSample(NamedTuple):
    """The figures that need a walk through each process's page tables, in kilobytes."""

    mapped_files: dict[int, int]
    """Each process's share of the files that it maps."""
    descendants: int


class MemoryMeter:
    """Measures the pod's use of host memory: from its cgroup if it has its own, and otherwise process by process."""

    def __init__(self, cgroup: Path = CGROUP, environment: Mapping[str, str] = os.environ) -> None:
        self._limit = memory_budget(cgroup, environment)
        # The variable cannot tell: for a container with no limit, the Downward API gives the node's allocatable memory.
        self._has_limit = any(limit < psutil.virtual_memory().total for limit in _cgroup_memory_limits(cgroup))
        self._cgroup = own_cgroup(cgroup, environment)
        self._sample = _SharedSample({}, 0)
        self._sampled_at = -math.inf
        self._sampling = threading.Lock()

    def budget(self, used: int) -> int:
        """The bytes that the pod may use. With no limit, that is what it uses and what the node has free besides."""
        if self._has_limit:
            return self._limit
        return min(self._limit, used + psutil.virtual_memory().available)

    def used(self, *pids: int) -> int:
        """The bytes in use by the pod, whose processes these are, with all that they have started."""
        if self._cgroup:
            return cgroup_used(self._cgroup)
        if self._sample.mapped_files.keys() != set(pids):  # a rank has started or ended
            self._take_sample(pids)
        elif time.monotonic() - self._sampled_at > SHARED_REFRESH_SECONDS and not self._sampling.locked():
            # It takes tens of milliseconds, for which the caller's loop would relay no token.
            threading.Thread(target=self._take_sample, args=[pids], daemon=True).start()
        sample = self._sample
        return 1024 * (sum(_kilobytes(pid, sample.mapped_files.get(pid, 0)) for pid in pids) + sample.descendants)

    def _take_sample(self, pids: Collection[int]) -> None:
        with self._sampling:
            self._sampled_at = time.monotonic()
            self._sample = _SharedSample({pid: _shared_kilobytes(pid) for pid in pids}, _descendants_kilobytes(pids))


def _status(pid: int) -> dict[str, int]:
    try:
        return _parse_counters(Path(f"/proc/{pid}/status").read_text())
    except OSError:  # the process has just ended
        return {}


def _mapped_kilobytes(status: dict[str, int]) -> int:
    return status.get("RssFile", 0) + status.get("RssShmem", 0)


def _kilobytes(pid: int, shared_kilobytes: int) -> int:
    """A process's private memory plus its share of what it maps with others, which may date from before an unload."""
    status = _status(pid)
    private = status.get("RssAnon", status.get("VmRSS", 0))
    return private + min(_mapped_kilobytes(status), shared_kilobytes)


def _shared_kilobytes(pid: int) -> int:
    """A process's share of the files that it maps, or all of them where the kernel does not tell the share."""
    with contextlib.suppress(OSError, KeyError):
        rollup = _parse_counters(Path(f"/proc/{pid}/smaps_rollup").read_text())
        return rollup["Pss_File"] + rollup["Pss_Shmem"]
    return _mapped_kilobytes(_status(pid))


def _descendants_kilobytes(pids: Collection[int]) -> int:
    """The proportional size of the other processes that these have started. Forks share even their private pages."""
    descendants: set[int] = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            descendants.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    kilobytes = 0
    for pid in descendants.difference(pids):
        with contextlib.suppress(OSError, KeyError):
            kilobytes += _parse_counters(Path(f"/proc/{pid}/smaps_rollup").read_text())["Pss"]
    return kilobytes
