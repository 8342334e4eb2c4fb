"""CUDA graphs: a pass is recorded once for each shape of its inputs, and then replayed with one call."""

import contextlib
import gc
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels.streams import STREAMS_PER_PRIORITY, give_back, lease_stream
from quartet_server.kernels.transfer import upload

log = logging.getLogger(__name__)

CAPTURE_ROOM_BYTES = 2 << 30

Agreement = Callable[[str | None], str | None]
"""From what went wrong on this rank to what did on any. NCCL needs all ranks to replay a pass, or none."""


class RecordedGraph(NamedTuple):
    """A captured CUDA graph."""

    replay: Callable[[], None]
    nbytes: int
    """How much the graphs' memory pool grew for this one."""


class _Graph(NamedTuple):
    """A recording, with the tensors that it reads and writes. A replay's inputs are copied into the first."""

    inputs: list[Tensor]
    output: Tensor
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
    """The CUDA graphs of one part of a model. They share a pool of memory, so only dropping them all frees any.

    They are captured on a stream that no other part uses. cuBLAS keeps a workspace for each stream, and torch frees
    that with any graph of the stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.problem: str | None = None
        """Why the part runs without graphs, until the next `drop`."""
        self.nbytes = 0
        self.replays = 0
        self.eager_runs = 0
        """The passes that were meant to be replayed, and ran without a graph because of a `problem`."""
        self._device = device
        self._graphs: dict[object, _Graph] = {}
        self._output_memory: list[Tensor] = []
        self._memory_pool: Any = None
        self._stream: torch.cuda.Stream | None = None
        self._give_stream_back: Callable[[], object] = lambda: None

    def drop(self) -> None:
        self.problem = None
        self.nbytes = 0
        self._graphs = {}
        self._output_memory = []
        self._memory_pool = None
        self._stream = None
        self._give_stream_back()

    def give_up(self, problem: str) -> None:
        """Has every later pass run eagerly. The other graphs go too, since a failed one takes their workspace along."""
        self.drop()
        self.problem = problem
        log.warning("A model runs without CUDA graphs, and so more slowly, since %s", problem)

    def run(
        self, name: object, function: Callable[..., Tensor], *inputs: Tensor, agree: Agreement = lambda problem: problem
    ) -> Tensor:
        """Replays the graph for this name and these shapes. If there is none, it calls `function` and then records it.

        Either way the work is done once. `function` must neither wait for the device nor change its inputs.
        """
        key = (name, *(tensor.shape for tensor in inputs))
        graph = self._graphs.get(key)
        if graph:
            for target, tensor in zip(graph.inputs, inputs, strict=True):
                target.copy_(upload(tensor, self._device))
            graph.recording.replay()
            self.replays += 1
            return graph.output.clone()  # the next replay may write over it
        fixed = [upload(tensor, self._device).clone() for tensor in inputs]
        if self.problem:
            self.eager_runs += 1
            return function(*fixed)
        with self._on_own_stream():  # compiling kernels and allocating that workspace cannot happen in a capture
            first_output = function(*fixed)
        problem = None
        try:
            output = self._memory_like(first_output)
            self._graphs[key] = _Graph(fixed, output, self.record(lambda: output.copy_(function(*fixed))))
            self.nbytes += self._graphs[key].nbytes
        except Exception as error:
            problem = f"a pass could not be captured ({str(error).strip().splitlines()[0]})."
        problem = agree(problem)
        first_output = first_output.clone()  # so that its memory is the main stream's
        if problem:
            self.give_up(problem)
        return first_output

    def record(self, work: Callable[[], object]) -> RecordedGraph:
        """Captures the kernels that `work` launches, and runs none of them."""
        if self._stream is None:
            raise RuntimeError(f"{STREAMS_PER_PRIORITY} other models have graphs on this GPU")
        self._memory_pool = self._memory_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        if torch.cuda.mem_get_info(self._device)[0] < CAPTURE_ROOM_BYTES:
            torch.cuda.empty_cache()  # during a capture, torch cannot free its cache to make room
        reserved_before = torch.cuda.memory_reserved(self._device)
        with _collector_paused(), self._on_own_stream():
            # Other threads use the device meanwhile, which the default mode would take for an error.
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # it would only say that an earlier error has spoilt it
                    self._end_capture(graph)
                raise
            self._end_capture(graph)
        return RecordedGraph(graph.replay, max(0, torch.cuda.memory_reserved(self._device) - reserved_before))

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11's allocator would take the capture to be going on for ever, and free nothing again.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._memory_pool)
            raise

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The block's work keeps its place among that of the main stream."""
        if self._device.type == "cuda" and self._stream is None:
            self._stream = lease_stream(self._device)
            if self._stream is not None:
                self._give_stream_back = weakref.finalize(self, give_back, self._stream)
        stream = self._stream
        if stream is None:
            yield
            return
        main = torch.cuda.current_stream(self._device)
        stream.wait_stream(main)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            main.wait_stream(stream)

    def _memory_like(self, output: Tensor) -> Tensor:
        """Graphs share the memory of their outputs. A decoder has dozens, and logits for each would take gigabytes."""
        memory = next((part for part in self._output_memory if len(part) >= output.nbytes), None)
        if memory is None:
            memory = torch.empty(output.nbytes, dtype=torch.uint8, device=self._device)
            self._output_memory.append(memory)
            self.nbytes += memory.nbytes
        return memory[: output.nbytes].view(output.dtype).view(output.shape)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection may free another graph or an event, and either would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
