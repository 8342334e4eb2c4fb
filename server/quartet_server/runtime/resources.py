"""How much memory and how many cores the pod may use, and how much memory it does."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from quartet_server.contract.settings import CPU_LIMIT_VARIABLE, MEMORY_LIMIT_VARIABLE

CGROUP = Path("/sys/fs/cgroup")
SHARED_SECONDS = 2
MOST_THREADS = 32  # past this, a step's tasks are too small to share


def _numbers(*files: Path) -> list[int]:
    """The positive numbers in those of the files that exist. "max" and -1 both mean no limit."""
    words: list[str] = []
    for file in files:
        with contextlib.suppress(OSError):
            words += file.read_text().split()
    return [int(word) for word in words if word.isdigit() and int(word) > 0]


def _given(environment: Mapping[str, str], name: str) -> list[int]:
    value = environment.get(name, "")
    return [int(value)] if value.isdigit() and int(value) > 0 else []


def memory_budget(cgroup: Path = CGROUP, environment: Mapping[str, str] = os.environ) -> int:
    limits = _numbers(cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits, *_given(environment, MEMORY_LIMIT_VARIABLE)])


def thread_count(cgroup: Path = CGROUP, environment: Mapping[str, str] = os.environ) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [allowed, MOST_THREADS, *_given(environment, CPU_LIMIT_VARIABLE)]
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if len(quota := _numbers(*(cgroup / file for file in files))) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def own_cgroup(
    cgroup: Path = CGROUP, environment: Mapping[str, str] = os.environ, pid: int | None = None
) -> Path | None:
    """Its folder, if it holds this container and nothing else. A machine's or a node's has another limit, or none."""
    for folder, name in ((cgroup, "memory.max"), (cgroup / "memory", "memory.limit_in_bytes")):
        limits, given = _numbers(folder / name), _given(environment, MEMORY_LIMIT_VARIABLE)
        if limits and given and abs(limits[0] - given[0]) < 1 << 20:
            with contextlib.suppress(OSError):
                members = (folder / "cgroup.procs").read_text().split()
                if (
                    str(pid or os.getpid()) == "1" and "1" in members and "0" not in members
                ):  # 0 is one that we cannot see
                    return folder
    return None


def cgroup_used(folder: Path) -> int:
    """Files count only as far as they are mapped, or are in a tmpfs. The rest of the page cache gives way."""
    stat = _fields((folder / "memory.stat").read_text())
    names = ("anon", "shmem", "file_mapped") if "anon" in stat else ("total_rss", "total_shmem", "total_mapped_file")
    return sum(stat.get(name, 0) for name in names)


def _fields(text: str) -> dict[str, int]:
    rows = (line.split() for line in text.splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


class MemoryMeter:
    def __init__(self) -> None:
        self.budget = memory_budget()
        self._cgroup = own_cgroup()
        self._shared: dict[int, tuple[float, int]] = {}

    def used(self, *pids: int) -> int:
        if self._cgroup:
            return cgroup_used(self._cgroup)
        self._shared = {pid: known for pid, known in self._shared.items() if pid in pids}
        return sum(map(self._of_process, pids))

    def _of_process(self, pid: int) -> int:
        """Its proportional size. Its share of mapped files is slow to find and slow to change, so is found seldom."""
        try:
            status = _fields(Path(f"/proc/{pid}/status").read_text())
            own = status["RssAnon"] if "RssAnon" in status else status.get("VmRSS", 0)
            if "RssAnon" in status and time.monotonic() - self._shared.get(pid, (-math.inf, 0))[0] > SHARED_SECONDS:
                self._shared[pid] = time.monotonic(), _shared_kilobytes(pid, status)
        except OSError:  # it has just ended
            return 0
        mapped = status.get("RssFile", 0) + status.get("RssShmem", 0)
        return 1024 * (own + min(mapped, self._shared.get(pid, (0, 0))[1]))


def _shared_kilobytes(pid: int, status: dict[str, int]) -> int:
    with contextlib.suppress(OSError, KeyError):
        rollup = _fields(Path(f"/proc/{pid}/smaps_rollup").read_text())
        return rollup["Pss_File"] + rollup["Pss_Shmem"]
    return status["RssFile"] + status["RssShmem"]
