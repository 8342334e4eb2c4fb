"""Chooses the backend that runs a model."""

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
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.reference import TorchBackend
from quartet_server.kernels.rounding import Rounding

log = logging.getLogger(__name__)

PLAIN_VARIABLE = "QUARTET_PLAIN_CUDA"
"""The environment variable that, set to 1, has a GPU run plain torch in place of the Triton kernels."""

_CUDA_PAGE_SIZE = 64
_CUDA_STEP_TOKENS = 4096


def select_backend(
    device: torch.device,
    asked: torch.dtype | None,
    stored: torch.dtype,
    rounding: Rounding | None = None,
    narrowing: Narrowing = Narrowing.NONE,
) -> Backend:
    """The fastest backend that can run on the device.

    `asked` is the user's dtype, if any, and `stored` is the checkpoint's. On the CPU, sums are float32 regardless.
    Of `narrowing`, the native kernels take what is faster on this processor.
    """
    if device.type == "cuda":
        return _cuda_backend(device, asked or stored, rounding)
    instruction_set = library.best()
    if instruction_set:
        allowed = narrowing if multiplies_bfloat16() else narrowing & ~Narrowing.BFLOAT16
        return NativeBackend(instruction_set, asked, rounding, allowed)
    return TorchBackend(
        device,
        torch.float32,
        kv_dtype=torch.float16,
        page_size=16,
        step_tokens=256,
        weight_dtype=asked,
        rounding=rounding,
    )


def multiplies_bfloat16() -> bool:
    """Tells whether the native kernels have bfloat16 products on this processor."""
    instruction_set = library.best()
    return bool(instruction_set and library.load(instruction_set).api.qt_multiplies_bfloat16())


def _cuda_backend(device: torch.device, dtype: torch.dtype, rounding: Rounding | None) -> Backend:
    if not _can_use_triton():
        return TorchBackend(device, dtype, dtype, _CUDA_PAGE_SIZE, _CUDA_STEP_TOKENS, rounding=rounding)
    from quartet_server.kernels.cuda.backend import CudaBackend  # here, because it imports Triton

    return CudaBackend(
        device,
        dtype,
        kv_dtype=dtype,
        page_size=_CUDA_PAGE_SIZE,
        step_tokens=_CUDA_STEP_TOKENS,
        rounding=rounding,
        memory_bound_rows=64,
        asynchronous=True,
        graphs=Graphs(device),
    )


@cache
def _can_use_triton() -> bool:
    if os.environ.get(PLAIN_VARIABLE) == "1":
        return False
    if find_spec("triton") and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return True
    log.warning("Triton, or the C compiler that it needs, is missing, so the slower torch path runs.")
    return False
