"""The device that models run on in the tests: the CPU, unless `make test-gpu` has set QUARTET_TEST_DEVICE."""

import os
from pathlib import Path

DEVICE = os.environ.get("QUARTET_TEST_DEVICE", "cpu")


def pod_environment(added):
    """Returns the variables for `quartet serve`. A PYTHONPATH among those `added` goes before the tests' own."""
    environment = {**os.environ, **added}
    sharing = DEVICE == "cuda" and Path(__file__).with_name("shared_gpu")
    folders = [added.get("PYTHONPATH"), sharing, os.environ.get("PYTHONPATH")]
    if any(folders):
        environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    return environment
