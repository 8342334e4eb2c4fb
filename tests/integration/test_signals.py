"""SIGTERM to a process that is still starting."""

import subprocess
import sys

import pytest

# Runs a module, and sends SIGTERM when it first imports a library. A container's first process drops a signal that it
# has no handler for, which ignoring the signal stands in for.
PROGRAM = """
import os, runpy, signal, sys

def terminate_at_a_library(event, arguments):
    if event == "import" and arguments[0] in ("asyncio", "pydantic", "msgspec", "typer", "aiohttp"):
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(99)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.addaudithook(terminate_at_a_library)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("quartet_server.gateway", 0),
        ("quartet_server.worker", 0),
        ("quartet_operator.cli serve", 0),
        ("quartet_operator.cli bench", 143),
    ],
)
def test_a_process_exits_before_its_first_library_is_imported(command, code):
    assert subprocess.run([sys.executable, "-c", PROGRAM, *command.split()], check=False).returncode == code
