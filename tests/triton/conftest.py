"""The CUDA backend: on a GPU if there is one, and otherwise under Triton's interpreter."""

import os

import pytest
import torch

from quartet_server.kernels.graphs import Graphs
from tests.support.graphs import FakeGraphs

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports triton


@pytest.fixture
def cuda():
    """A function that makes a CUDA backend."""
    from quartet_server.kernels.cuda.backend import CudaBackend

    def make_backend(dtype=torch.float32, **options):
        device = torch.device("cuda:0" if ON_GPU else "cpu")
        graphs = Graphs(device) if ON_GPU else FakeGraphs(device)
        return CudaBackend(
            device, dtype, dtype, page_size=64, step_tokens=100, asynchronous=True, graphs=graphs, **options
        )

    torch.manual_seed(0)
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield make_backend
