import psutil
import pytest

from quartet_server.contract.roles import Role, placement
from quartet_server.worker import resources
from quartet_server.worker.sizing import Room, pool_pages

GIB = 2**30


def cgroup(folder, files):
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


@pytest.mark.parametrize(
    ("used", "sharers", "expected"), [(250, 1, 50), (250, 2, 25), (740, 1, 4), (900, 1, 4), (0, 1, 60)]
)
def test_a_pool_takes_its_share_of_three_quarters_of_the_budget(used, sharers, expected):
    assert pool_pages(Room(1000, used), sharers, page_bytes=10, least=4, most=60) == expected


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("", "decode decode decode decode"),
        ("visual audio prefill decode", "visual audio prefill decode"),
        ("prefill decode", "prefill prefill prefill decode"),
        ("audio decode", "decode audio decode decode"),
        ("visual prefill", "visual prefill prefill prefill"),
        ("visual audio", "visual audio audio audio"),
        ("visual", "visual visual visual visual"),
    ],
)
def test_a_role_that_is_left_out_runs_in_the_next_or_else_the_last(listed, expected):
    assert list(placement([Role(name) for name in listed.split()]).values()) == expected.split()
