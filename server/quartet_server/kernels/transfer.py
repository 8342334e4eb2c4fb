"""Moving tensors between the host and a GPU without making either wait. On the CPU, nothing moves."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

SIDE_STREAM_BYTES = 1 << 20  # a larger upload takes the side stream, and so overlaps the step that is running


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """A second stream, whose copies run beside the kernels of the main one."""
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Starts copying a tensor to the device. Kernels that are launched afterwards wait for it; the host does not."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    pinned = tensor.contiguous().pin_memory()
    if tensor.nbytes < SIDE_STREAM_BYTES:
        return pinned.to(device, non_blocking=True)
    main = torch.cuda.current_stream(device)
    side = _side_stream(device)
    with torch.cuda.stream(side):
        uploaded = pinned.to(device, non_blocking=True)
    main.wait_stream(side)
    uploaded.record_stream(main)  # or its memory could be reused while the main stream still reads it
    return uploaded


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts copying a tensor to the host. The returned function waits for that copy, and not for later work."""
    if tensor.is_cpu:
        return lambda: tensor
    side = _side_stream(tensor.device)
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
