"""CUDA graphs: a pass is recorded once for each shape of its inputs, and then replayed with one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels.transfer import upload


class RecordedGraph(NamedTuple):
    """A captured CUDA graph."""

    replay: Callable[[], None]
    output: Tensor
    """The tensor that each replay writes anew."""
    nbytes: int
    """How much the graphs' memory pool grew for this one."""


class _Graph(NamedTuple):
    """A recording, with the tensors that it reads. A replay's inputs are copied into those."""

    inputs: list[Tensor]
    recording: RecordedGraph

    @property
    def nbytes(self) -> int:
        return self.recording.nbytes + sum(tensor.nbytes for tensor in self.inputs)


def bucket(count: int, step: int) -> int:
    """Rounds up to a power of two as far as `step`, and to a multiple of it from there, to need few graphs."""
    if count <= step:
        return 1 << (count - 1).bit_length()
    return -(-count // step) * step


def padded(tensor: Tensor, count: int, value: int = 0, dim: int = 0) -> Tensor:
    """The tensor, extended with `value` until `dim` has the size `count`."""
    missing = count - tensor.shape[dim]
    if missing == 0:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = missing
    return torch.cat([tensor, tensor.new_full(shape, value)], dim)


class Graphs:
    """The CUDA graphs of one part of a model. They share a pool of memory, so only dropping them all frees any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[object, _Graph] = {}
        self._memory_pool: Any = None

    @property
    def nbytes(self) -> int:
        return sum(graph.nbytes for graph in self._graphs.values())

    def drop(self) -> None:
        self._graphs = {}
        self._memory_pool = None

    def run(self, name: object, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Replays the graph for this name and these shapes, after recording `function` as that graph if there is none.

        `function` must not wait for the device, nor change its inputs, and running it twice must do no harm.
        """
        key = (name, *(tensor.shape for tensor in inputs))
        if key not in self._graphs:
            fixed = [upload(tensor, self._device).clone() for tensor in inputs]
            self._graphs[key] = _Graph(fixed, self.record(lambda: function(*fixed)))
        fixed, recording = self._graphs[key]
        for target, tensor in zip(fixed, inputs, strict=True):
            target.copy_(upload(tensor, self._device))
        recording.replay()
        return recording.output.clone()  # the next graph of the pool may write over it

    def record(self, work: Callable[[], Tensor]) -> RecordedGraph:
        """Captures the kernels that `work` launches."""
        work()  # compiles the kernels, which cannot happen while recording
        self._memory_pool = self._memory_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Other threads store embeddings on the device meanwhile, which the default mode would take for an error.
        with torch.cuda.graph(graph, self._memory_pool, capture_error_mode="thread_local"):
            reserved_before = torch.cuda.memory_reserved(self._device)
            output = work()
        growth = torch.cuda.memory_reserved(self._device) - reserved_before
        return RecordedGraph(graph.replay, output, max(0, growth))
