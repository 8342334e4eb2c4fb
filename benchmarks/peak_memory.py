"""Measures a server's peak memory, with no sampling that would take time from it."""

from pathlib import Path

import psutil


def _processes(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def forget_peak(pid: int) -> None:
    """Has the kernel start each process's high-water mark anew."""
    for process in _processes(pid):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def peak_bytes(pid: int) -> int:
    """Sums the high-water marks of a process and its descendants. A page that several share is counted once."""
    total = 0
    for process in _processes(pid):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
        now = process.memory_full_info()
        total += int(status["VmHWM"].split()[0]) * 1024 - (now.rss - now.pss)
    return total
