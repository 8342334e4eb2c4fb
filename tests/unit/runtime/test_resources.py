"""A pod's limits and its use of memory, read from cgroup folders that the tests write."""

import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from quartet_server.runtime import resources

GIB = 2**30


def cgroup(folder, files):
    """Writes these files into the folder, and returns it."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ({}, "", None),
        ({"memory.max": "max"}, "", None),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, "", None),
        ({"memory.max": str(GIB)}, str(2 * GIB), GIB),
        ({"memory/memory.limit_in_bytes": str(2 * GIB)}, "", 2 * GIB),
        ({"memory.max": str(2 * GIB)}, str(GIB), GIB),
    ],
)
def test_the_budget_is_the_least_limit(tmp_path, files, given, expected):
    budget = resources.memory_budget(cgroup(tmp_path, files), {"QUARTET_MEMORY_LIMIT": given})
    assert budget == (expected or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ({"memory.max": "max"}, 60, 4),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, 60, 4),
        ({}, 2, 2),
        ({"memory.max": str(8 * GIB)}, 8, 8),
    ],
    ids=["no limit", "no limit in v1", "a limit that only the variable shows", "a limit"],
)
def test_with_no_limit_the_budget_is_what_the_node_has_free(tmp_path, monkeypatch, files, given, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=3 * GIB))
    meter = resources.MemoryMeter(cgroup(tmp_path, files), {"QUARTET_MEMORY_LIMIT": str(given * GIB)})
    assert meter.budget(used=GIB) == expected * GIB


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ({"cpu.max": "max 100000"}, "", 32),
        ({"cpu.max": "200000 100000"}, "96", 2),
        ({"cpu.max": "50000 100000"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "6", 6),
        ({"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, "", 3),
    ],
)
def test_threads_follow_the_limit_on_a_96_core_node(tmp_path, monkeypatch, files, given, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(96)), raising=False)
    assert resources.thread_count(cgroup(tmp_path, files), {"QUARTET_CPU_LIMIT": given}) == expected


V2 = {"memory.max": f"{1 << 30}", "cgroup.procs": "1 7", "memory.stat": "anon 100\nfile 9000\nfile_mapped 20\nshmem 3"}
V1 = {
    "memory/memory.limit_in_bytes": f"{1 << 30}",
    "memory/cgroup.procs": "1 7",
    "memory/memory.stat": "rss 1\ntotal_cache 9000\ntotal_rss 100\ntotal_mapped_file 20\ntotal_shmem 3",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_cgroup_counts_mapped_weights_and_tmpfs_but_not_the_page_cache(tmp_path, files):
    folder = resources.own_cgroup(cgroup(tmp_path, files), {"QUARTET_MEMORY_LIMIT": f"{1 << 30}"}, pid=1)
    assert resources.cgroup_used(folder) == 123


@pytest.mark.parametrize(
    ("changes", "limit", "pid"),
    [({}, 1 << 29, 1), ({"memory.max": "max"}, 1 << 30, 1), ({"cgroup.procs": "0 1"}, 1 << 30, 1), ({}, 1 << 30, 7)],
    ids=["the machine's limit", "no limit", "strangers in it", "one of several pods in a container"],
)
def test_a_cgroup_that_is_not_the_containers_own_does_not_count(tmp_path, changes, limit, pid):
    assert resources.own_cgroup(cgroup(tmp_path, V2 | changes), {"QUARTET_MEMORY_LIMIT": str(limit)}, pid) is None


def test_a_process_is_charged_for_a_file_that_it_maps_and_not_for_one_that_it_has_read(tmp_path):
    def used():
        return resources.MemoryMeter().used(os.getpid())

    file = tmp_path / "weights"
    file.write_bytes(bytes(64 << 20))
    before = used()
    file.read_bytes()
    assert used() - before < 16 << 20
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert sum(mapped[::4096]) == 0
        assert used() - before > 48 << 20


def test_a_process_that_a_rank_starts_is_counted_once(tmp_path):
    size = 100 << 20
    program = f"held = b'x' * {size}; print(flush=True); input()"
    alone = resources.MemoryMeter(tmp_path, {}).used(os.getpid())
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        for pids in ([os.getpid()], [os.getpid(), child.pid]):
            assert resources.MemoryMeter(tmp_path, {}).used(*pids) - alone == pytest.approx(size, rel=0.3)
        child.communicate(b"\n")
