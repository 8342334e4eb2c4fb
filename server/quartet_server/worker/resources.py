"""How much memory and how many cores the pod may use, and how much memory it does."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path

import psutil

from quartet_server.contract.settings import CPU_LIMIT_VARIABLE, MEMORY_LIMIT_VARIABLE

CGROUP = Path("/sys/fs/cgroup")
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


def memory_used(*pids: int) -> int:
    """The resident memory of these processes. The page cache counts only as far as they have it mapped."""
    used = 0
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            used += psutil.Process(pid).memory_info().rss
    return used
