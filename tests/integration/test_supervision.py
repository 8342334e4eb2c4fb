"""A worker and its ranks, as processes."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from quartet_server.contract.settings import REFUSED_EXIT_CODE, WorkerSettings
from quartet_server.runtime.process import CrashedError
from quartet_server.worker.nodes.followers import FollowerPods
from quartet_server.worker.nodes.place import GroupPlace
from quartet_server.worker.ranks import group
from quartet_server.worker.ranks.processes import RankProcesses
from tests.support.deployment import TOKEN, eventually

SETTINGS = {"role": "decode", "stages": {"decode": {}}, "device": "cpu", "models": []}


@pytest.fixture
def start_worker(tmp_path):
    """A function that starts a worker with these changes to `SETTINGS`. What is still running at the end is killed."""
    processes = []

    def start(**changes):
        settings = SETTINGS | changes
        file = tmp_path / "settings.json"
        file.write_text(WorkerSettings(**settings).model_dump_json())
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [
                sys.executable,
                "-m",
                "quartet_server.worker",
                "--settings",
                file,
                "--fd",
                str(listener.fileno()),
            ]
            options = {"env": {**os.environ, "QUARTET_TOKEN": TOKEN}, "stderr": subprocess.PIPE, "text": True}
            processes.append(psutil.Popen(command, pass_fds=[listener.fileno()], **options))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            process.kill()
            process.wait()


def is_rank(process):
    """A worker that starts also has short-lived children, which its libraries run."""
    with contextlib.suppress(psutil.Error):
        return "quartet_server.rank" in process.cmdline()
    return False


def last_words(process):
    """Waits for the process to end, and returns the last line of its standard error and its exit code."""
    _, errors = process.communicate(timeout=120)
    return errors.splitlines()[-1], process.returncode


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_cuda_worker_without_a_gpu_refuses_and_says_so(start_worker):
    line, code = last_words(start_worker(device="cuda"))
    assert "set device: cpu" in line
    assert code == REFUSED_EXIT_CODE


def test_a_pod_ends_when_restarting_its_ranks_does_not_help(start_worker):
    worker = start_worker()
    killed = []
    for _ in range(group.MOST_FAILURES):
        rank = eventually(lambda: [child for child in worker.children() if child not in killed and is_rank(child)])[0]
        killed.append(rank)
        rank.kill()
    line, code = last_words(worker)
    assert line == "Rank 0 of decode group 0 was ended by signal 9. The group has failed 4 times in a row."
    assert code == 1


def test_ranks_end_when_their_parent_is_killed_even_if_they_hang(start_worker):
    worker = start_worker(tensor_parallel=2)
    eventually(lambda: sorted(child.name() for child in worker.children()) == ["decode-g0-r0", "decode-g0-r1"])
    ranks = worker.children()
    ranks[1].suspend()
    worker.kill()
    worker.communicate(timeout=120)  # the pipe closes only when the ranks, which share it, have ended too
    eventually(lambda: all(not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE for rank in ranks))


async def test_ranks_that_do_not_start_in_time_are_given_up(monkeypatch):
    for name, value in {"START_SECONDS": 0.01, "PING_SECONDS": 0.02, "MOST_FAILURES": 1}.items():
        monkeypatch.setattr(group, name, value)
    before = set(psutil.Process().children())
    settings = WorkerSettings(**SETTINGS, tensor_parallel=2)
    replica = group.DataParallelReplica(0, settings, RankProcesses(), FollowerPods(settings, GroupPlace(), None, ""))
    with pytest.raises(CrashedError, match=r"has not started within 0\.01 seconds"):
        await replica.run(lambda: None, None)
    assert set(psutil.Process().children()) <= before
