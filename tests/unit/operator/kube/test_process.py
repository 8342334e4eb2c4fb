"""The operator's process, as its container starts it."""

import subprocess
import sys


def test_sigterm_ends_the_operator_before_its_libraries_are_imported():
    command = [sys.executable, "-X", "importtime", "-m", "quartet_operator.kube"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env={}) as operator:
        assert any("asyncio" in line for line in operator.stderr)
        operator.terminate()
        operator.communicate()
    # With no handler this would be -15, and a container's first process would not have ended at all.
    assert operator.returncode == 0
