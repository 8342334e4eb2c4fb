"""Moving tensors between the host and a GPU without making either wait. On the CPU, nothing moves."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from quartet_server.kernels.streams import shared_stream

SIDE_STREAM_BYTES = 1 << 20  # a larger upload takes the side stream, and so overlaps the step that is running
PIECE_BYTES = 32 << 20
PIECES_UNDER_WAY = 2


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Starts copying a tensor to the device. Kernels that are launched afterwards wait for it; the host does not."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    pinned = tensor.contiguous().pin_memory()
    if tensor.nbytes < SIDE_STREAM_BYTES:
        return pinned.to(device, non_blocking=True)
    main = torch.cuda.current_stream(device)
    side = shared_stream(device, "copies")
    with torch.cuda.stream(side):
        uploaded = pinned.to(device, non_blocking=True)
    main.wait_stream(side)
    uploaded.record_stream(main)  # or its memory could be reused while the main stream still reads it
    return uploaded


def upload_weight(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns a dense copy on the device. A large one goes in pieces, so that a file is read while the bus is busy."""
    if device.type == "cpu" or not tensor.is_cpu or tensor.nbytes < SIDE_STREAM_BYTES:
        return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    target = torch.empty(tensor.shape, dtype=dtype, device=device)
    rows = max(1, PIECE_BYTES * len(tensor) // tensor.nbytes)
    under_way: deque[Callable[[], None]] = deque()
    for piece, into in zip(tensor.split(rows), target.split(rows), strict=True):
        if len(under_way) == PIECES_UNDER_WAY:
            under_way.popleft()()  # torch then has a pinned buffer to hand out again
        pinned = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        into.copy_(pinned.to(device, non_blocking=True))
        under_way.append(mark(device))
    return target


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts copying a tensor to the host. The returned function waits for that copy, and not for later work."""
    if tensor.is_cpu:
        return lambda: tensor
    side = shared_stream(tensor.device, "copies")
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    side.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(side):
        host.copy_(tensor, non_blocking=True)
    tensor.record_stream(side)
    copied = side.record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return host

    return wait


def mark(device: torch.device) -> Callable[[], None]:
    """Returns a function with which any thread can sleep until the device has done all that it has been given."""
    if device.type == "cpu":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event.synchronize


@contextlib.contextmanager
def beside_steps(device: torch.device, purpose: str) -> Iterator[None]:
    """Lets another thread than the one that steps use the device. When the block is left, its work there is done.

    Waiting for the whole device would hold up the steps, and break a CUDA graph that one of them is capturing.
    """
    if device.type == "cpu":
        yield
        return
    torch.cuda.set_device(device)  # each thread has its own current device
    with torch.cuda.stream(shared_stream(device, purpose)):
        try:
            yield
        finally:
            mark(device)()
