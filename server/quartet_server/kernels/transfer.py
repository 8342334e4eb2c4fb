"""Moving tensors between the host and a GPU without making either wait. On the CPU, nothing moves."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

ASIDE_BYTES = 1 << 20  # a larger upload takes the side stream, and so overlaps the step that is running


@cache
def _side(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    pinned = tensor.contiguous().pin_memory()
    if tensor.nbytes < ASIDE_BYTES:
        return pinned.to(device, non_blocking=True)
    main = torch.cuda.current_stream(device)
    with torch.cuda.stream(_side(device)):
        placed = pinned.to(device, non_blocking=True)
    main.wait_stream(_side(device))
    placed.record_stream(main)
    return placed


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts the copy. The function waits for it, and not for work that was queued after it."""
    if tensor.is_cpu:
        return lambda: tensor
    side, host = _side(tensor.device), torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    side.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(side):
        host.copy_(tensor, non_blocking=True)
    tensor.record_stream(side)
    copied = side.record_event()

    def arrived() -> Tensor:
        copied.synchronize()
        return host

    return arrived
