"""CUDA graphs, as far as a CPU can stand in for them."""

import torch

from quartet_server.kernels.graphs import Graphs, RecordedGraph
from quartet_server.kernels.reference import TorchBackend
from quartet_server.kernels.waits import finding_waits

CPU = torch.device("cpu")


class FakeGraphs(Graphs):
    """Replays a recording by running its function, which may then wait for nothing.

    As with a real graph, recording computes nothing, and a replay knows only the first call's function and tensors.
    """

    def __init__(self, device):
        super().__init__(device)
        self.recordings = 0

    def record(self, work):
        self.recordings += 1

        def replay():
            with finding_waits() as waits:
                work()
            assert not waits, f"{waits} cannot be in a graph"

        return RecordedGraph(replay, 0)


class StandInBackend(TorchBackend):
    """Plain torch on the CPU with a GPU's ways: graphs, overlapped steps, and experts in one grouped product."""

    def __init__(self, dtype=torch.float32, page_size=64, step_tokens=100, **options):
        super().__init__(
            CPU, dtype, dtype, page_size, step_tokens, asynchronous=True, graphs=FakeGraphs(CPU), **options
        )

    def has_grouped_mm(self, shape):
        return not any(side % 8 for side in shape)
