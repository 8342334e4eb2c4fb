"""Whatever a call does costs only its own sandbox."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from quartet_server.runtime.sandbox import Allowance, ForkServer, NoSandboxError, Sandbox, SandboxDiedError
from tests.support.deployment import eventually

ALLOWANCE = Allowance(0.2, 16 << 20, 16 << 20)


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, closing(ForkServer("sandboxed")) as server:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
        yield server


@pytest.mark.parametrize("call", ["crash", "spin", ["allocate", 64 << 20]])
def test_a_call_that_crashes_or_takes_too_much_ends_no_other_sandbox(server, call):
    neighbour = Sandbox(server)
    pid = neighbour.call("pid", ALLOWANCE)
    with pytest.raises(SandboxDiedError):
        Sandbox(server).call(call, ALLOWANCE)
    assert neighbour.call(["allocate", 4 << 20], ALLOWANCE) == pid


def test_closing_a_sandbox_ends_its_process_in_the_middle_of_a_call(server, tmp_path):
    sandbox = Sandbox(server)
    pid = sandbox.call("pid", ALLOWANCE)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(sandbox.call, ["sleep", str(tmp_path / "begun")], ALLOWANCE)
        eventually((tmp_path / "begun").exists)
        sandbox.close()
        with pytest.raises(SandboxDiedError):
            call.result(timeout=30)
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_fork_server_that_has_died_is_started_again(server):
    sandbox = Sandbox(server)
    parent = psutil.Process(sandbox.call("pid", ALLOWANCE)).parent()
    parent.kill()
    eventually(lambda: parent.status() == psutil.STATUS_ZOMBIE)
    other = Sandbox(server)
    assert psutil.Process(other.call("pid", ALLOWANCE)).ppid() != parent.pid


def test_a_program_that_cannot_start_is_not_blamed_on_the_call():
    with closing(ForkServer("no_such_module")) as server, pytest.raises(NoSandboxError):
        Sandbox(server).call("pid", ALLOWANCE)
