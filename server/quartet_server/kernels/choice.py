"""Which backend runs a model."""

import logging
import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch

from quartet_server.kernels.backend import Backend
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.reference import TorchBackend

log = logging.getLogger(__name__)

PLAIN_VARIABLE = "QUARTET_PLAIN_CUDA"


def select_backend(
    device: torch.device, asked: torch.dtype | None, stored: torch.dtype, int8: Int8 | None = None
) -> Backend:
    """`asked` is the user's dtype, if any, and `stored` the checkpoint's. On the CPU, sums are float32 regardless."""
    if device.type == "cuda":
        dtype = asked or stored
        if not _has_triton():
            return TorchBackend(device, dtype, dtype, page_size=64, step_tokens=4096, int8=int8)
        from quartet_server.kernels.cuda.backend import CudaBackend

        return CudaBackend(
            device, dtype, dtype, 64, 4096, int8=int8, free_rows=64, asynchronous=True, graphs=Graphs(device)
        )
    if instruction_set := library.best():
        return NativeBackend(instruction_set, asked, int8)
    return TorchBackend(
        device, torch.float32, torch.float16, page_size=16, step_tokens=256, weight_dtype=asked, int8=int8
    )


@cache
def _has_triton() -> bool:
    if os.environ.get(PLAIN_VARIABLE) == "1":
        return False
    if find_spec("triton") and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return True
    log.warning("Triton, or the C compiler that it needs, is missing, so the slower torch path runs.")
    return False
