"""The device that the GPU tests run on: the first GPU, or the CPU if QUARTET_TEST_DEVICE asks it to stand in."""

import dataclasses
import os

import pytest
import torch

from quartet_server.kernels.choice import select_backend
from tests.support.graphs import StandInBackend


@pytest.fixture(scope="session")
def device():
    if os.environ.get("QUARTET_TEST_DEVICE") == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device; `make test-gpu DEVICE=cpu` has the CPU stand in")
    return torch.device("cuda:0")


@pytest.fixture
def make_backend(device):
    """Gives a function from a dtype to the device's backend."""
    backends = []

    def make(dtype=torch.float32, **options):
        if device.type == "cuda":
            backends.append(dataclasses.replace(select_backend(device, dtype, torch.float32), **options))
            return backends[-1]
        return StandInBackend(dtype, **{"step_tokens": 4096} | options)

    yield make
    for backend in backends:
        if backend.graphs:
            backend.graphs.drop()  # which gives its stream back, of which torch has only 32


@pytest.fixture
def gpu(device):
    """The device, for a test in which nothing can stand in for it."""
    if device.type != "cuda":
        pytest.skip("only a GPU has this")
    return device
