"""CUDA graphs: a pass is recorded once for each shape of its inputs, and then replayed with one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels.transfer import upload


class Recording(NamedTuple):
    replay: Callable[[], None]
    output: Tensor
    """Each replay writes it anew."""
    nbytes: int
    """By which the pool grew."""


def bucket(count: int, step: int) -> int:
    """Powers of two up to `step`, and its multiples from there."""
    return 1 << (count - 1).bit_length() if count <= step else -(-count // step) * step


def padded(tensor: Tensor, count: int, value: int = 0, dim: int = 0) -> Tensor:
    if (missing := count - tensor.shape[dim]) == 0:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = missing
    return torch.cat([tensor, tensor.new_full(shape, value)], dim)


class Graphs:
    """Those of one part of a model. They share a pool of memory, so only dropping them all frees any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[object, tuple[list[Tensor], Recording]] = {}
        self._pool: Any = None

    @property
    def nbytes(self) -> int:
        return sum(it.nbytes + sum(tensor.nbytes for tensor in inputs) for inputs, it in self._graphs.values())

    def drop(self) -> None:
        self._graphs, self._pool = {}, None

    def run(self, name: object, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function` must not wait for the device, nor change its inputs, and running it twice must do no harm."""
        key = name, *(tensor.shape for tensor in inputs)
        if key not in self._graphs:
            fixed = [upload(tensor, self._device).clone() for tensor in inputs]
            self._graphs[key] = fixed, self.record(lambda: function(*fixed))
        fixed, recording = self._graphs[key]
        for place, tensor in zip(fixed, inputs, strict=True):
            place.copy_(upload(tensor, self._device))
        recording.replay()
        return recording.output.clone()  # the next graph of the pool may write over it

    def record(self, work: Callable[[], Tensor]) -> Recording:
        work()  # compiles the kernels, which cannot happen while recording
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(
            graph, self._pool, capture_error_mode="thread_local"
        ):  # others store embeddings meanwhile
            before = torch.cuda.memory_reserved(self._device)
            output = work()
        return Recording(graph.replay, output, max(0, torch.cuda.memory_reserved(self._device) - before))
