"""CUDA graphs, as far as a CPU can stand in for them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quartet_server.kernels.graphs import Graphs, RecordedGraph

# On a GPU, each of these makes the host and the device wait for each other.
_SYNCHRONISING_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "_unique2", "equal")


class _OnlyRecordableOperations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function.overloadpacket.__name__ not in _SYNCHRONISING_OPERATIONS, f"{function} cannot be in a graph"
        return function(*arguments, **(keywords or {}))


class FakeGraphs(Graphs):
    """Replays a recording by running its function again.

    As with a real graph, a replay knows only the first call's function and tensors, and overwrites the outputs of the
    other recordings.
    """

    def __init__(self, device):
        super().__init__(device)
        self.outputs = []
        self.replays = 0

    def record(self, work):
        with _OnlyRecordableOperations():
            output = work()
        self.outputs.append(output)

        def replay():
            self.replays += 1
            for recorded_output in self.outputs:
                recorded_output.fill_(torch.nan)
            output.copy_(work())

        return RecordedGraph(replay, output, output.nbytes)
