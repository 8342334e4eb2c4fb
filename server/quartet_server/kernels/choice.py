"""Chooses the backend that runs a model."""

import torch

from quartet_server.kernels.backend import Backend
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.cuda.support import ADA, AMPERE, capability_of, triton_problem
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.reference import TorchBackend
from quartet_server.kernels.rounding import Rounding


def select_backend(
    device: torch.device,
    asked: torch.dtype | None,
    stored: torch.dtype,
    rounding: Rounding | None = None,
    narrowing: Narrowing = Narrowing.NONE,
) -> Backend:
    """The fastest backend that can run on the device.

    `asked` is the user's dtype, if any, and `stored` is the checkpoint's. On the CPU, sums are float32 regardless.
    Of `narrowing`, a backend takes what is faster on this device.
    """
    if device.type == "cuda":
        return _cuda_backend(device, asked, stored, rounding, narrowing)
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


def _cuda_backend(
    device: torch.device,
    asked: torch.dtype | None,
    stored: torch.dtype,
    rounding: Rounding | None,
    narrowing: Narrowing,
) -> Backend:
    capability = capability_of(device)
    dtype = asked or (torch.float16 if stored == torch.bfloat16 and capability < AMPERE else stored)
    backend_type = TorchBackend
    has_triton = triton_problem(device) is None
    if has_triton:
        from quartet_server.kernels.cuda.backend import CudaBackend  # here, because it imports Triton

        backend_type = CudaBackend
    return backend_type(
        device,
        dtype,
        kv_dtype=dtype,
        page_size=64,
        step_tokens=4096,
        mixed_prefill_tokens=2048,
        rounding=rounding,
        memory_bound_rows=64,
        asynchronous=has_triton,  # without it, sampling waits for the GPU
        graphs=Graphs(device),
        multiplies_fp8=capability >= ADA and dtype == torch.bfloat16 and Narrowing.INT8 in narrowing,
    )
