"""CUDA graphs, as far as a CPU can stand in for them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quartet_server.kernels.graphs import Graphs, Recording

_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "_unique2", "equal")


class _Recordable(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function.overloadpacket.__name__ not in _WAITING, f"{function} cannot be in a graph"
        return function(*arguments, **(keywords or {}))


class Reruns(Graphs):
    """Like a graph, a replay knows only the first call's function and tensors, and spoils the others' outputs."""

    def __init__(self, device):
        super().__init__(device)
        self.outputs, self.replays = [], 0

    def record(self, work):
        with _Recordable():
            self.outputs.append(output := work())

        def replay():
            self.replays += 1
            for other in self.outputs:
                other.fill_(torch.nan)
            output.copy_(work())

        return Recording(replay, output, output.nbytes)
