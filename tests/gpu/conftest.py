"""The device that the GPU tests run on: the first GPU, or the CPU if QUARTET_TEST_DEVICE asks it to stand in."""

import os

import pytest
import torch

from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.reference import TorchBackend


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

    def make(dtype=torch.float32):
        if device.type == "cuda":
            return select_backend(device, dtype, torch.float32)
        # With a GPU's settings, the engine computes in `dtype` and overlaps its steps, as it does there.
        return TorchBackend(device, dtype, dtype, page_size=64, step_tokens=4096, asynchronous=True)

    return make
