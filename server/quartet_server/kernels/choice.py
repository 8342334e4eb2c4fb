"""Which backend runs a model."""

import logging
from functools import cache

import torch

from quartet_server.kernels.backend import Backend
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.reference import TorchBackend

log = logging.getLogger(__name__)

CUDA_PAGE_SIZE = 256  # flash attention reads pages of a multiple of this


def select_backend(device: torch.device, asked: torch.dtype | None, stored: torch.dtype) -> Backend:
    """`asked` is the user's dtype, if any, and `stored` the checkpoint's. On the CPU, sums are float32 regardless."""
    if device.type == "cuda":
        return TorchBackend(device, asked or stored, asked or stored, CUDA_PAGE_SIZE, step_tokens=4096)
    if instruction_set := _instruction_set():
        return NativeBackend(instruction_set, asked)
    return TorchBackend(device, torch.float32, torch.float16, page_size=16, step_tokens=256, weight_dtype=asked)


@cache
def _instruction_set() -> str | None:
    best = next(iter(library.available()), None)
    if best is None:
        log.warning("The native CPU kernels are missing, so the slower torch path runs. Reinstall with a C++ compiler.")
    return best
