"""Finds the build of the kernels that suits this processor, and declares what `src/api.h` declares."""

import ctypes
import logging
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch

from quartet_server.kernels import cpu

_log = logging.getLogger(__name__)

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
ACTIVATIONS = {None: 0, "gelu": 1, "gelu_pytorch_tanh": 2}


class Matrix(ctypes.Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        *((name, c_int32) for name in ("inputs", "outputs", "dtype", "gated")),
    )


class Fused(ctypes.Structure):
    _fields_ = (
        ("norm", c_void_p),
        ("norm_bias", c_void_p),
        ("epsilon", c_float),
        ("activation", c_int32),
        ("add", c_int32),
    )


class Filter(ctypes.Structure):
    _fields_ = (("starts", c_void_p), ("weights", c_void_p), ("outputs", c_int32), ("taps", c_int32))


class Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Pool(ctypes.Structure):
    _fields_ = (
        ("keys", c_void_p),
        ("values", c_void_p),
        *((name, c_int32) for name in ("layers", "pages", "heads", "head_size", "dtype")),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("starts", "lengths", "tables", "slots")),
        ("sequences", c_int32),
        ("table_width", c_int32),
    )


class Attention(ctypes.Structure):
    _fields_ = (("heads", c_int32), ("causal", c_int32), ("window", c_int32), ("scale", c_float), ("softcap", c_float))


class LlamaLayer(ctypes.Structure):
    _fields_ = (
        *((name, Matrix) for name in ("qkv", "out", "gate_up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "feed_forward_norm", "query_norm", "key_norm")),
        ("epsilon", c_float),
        ("attention", Attention),
    )


_PROCEDURES: dict[str, list[type]] = {
    "qt_set_threads": [c_int32],
    "qt_pack": [POINTER(Matrix), POINTER(Rows), c_int32],
    "qt_rows": [POINTER(Matrix), c_void_p, c_int32, c_void_p],
    "qt_linear": [POINTER(Matrix), POINTER(Fused), c_void_p, c_int32, c_void_p],
    "qt_draw": [c_void_p, c_int32, c_int32, c_void_p, c_void_p],
    "qt_llama_layers": [POINTER(LlamaLayer), c_int32, POINTER(Pool), POINTER(Batch), *[c_void_p] * 3],
    "qt_resize_across": [POINTER(Filter), c_void_p, c_int32, c_int32, c_void_p],
    "qt_resize_down": [POINTER(Filter), c_void_p, c_int32, c_void_p],
    "qt_kv_write": [POINTER(Pool), c_int32, c_void_p, c_int32, c_void_p, c_void_p],
    "qt_kv_copy": [POINTER(Pool), c_void_p, c_int32, c_void_p, c_void_p, c_int32],
    "qt_attend": [POINTER(Pool), c_int32, POINTER(Batch), POINTER(Attention), c_void_p, c_void_p],
    "qt_llama_attention": [POINTER(LlamaLayer), POINTER(Pool), c_int32, POINTER(Batch), *[c_void_p] * 4],
    "qt_llama_feed_forward": [POINTER(LlamaLayer), c_int32, c_void_p, c_void_p],
}


def available() -> dict[str, Path]:
    """The builds that are installed and that this processor runs, best first.

    torch has already asked the processor, and lets `ATEN_CPU_CAPABILITY` lower the answer.
    """
    runnable = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    return {
        name: path
        for name in (*runnable, "baseline")
        for folder in cpu.__path__
        if (path := Path(folder, f"libquartet_{name}.so")).exists()
    }


@cache
def best() -> str | None:
    found = next(iter(available()), None)
    if found is None:
        _log.warning(
            "The native CPU kernels are missing, so the slower torch path runs. Reinstall with a C++ compiler."
        )
    return found


@cache
def load(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(available()[instruction_set]))
    for name, arguments in _PROCEDURES.items():
        procedure = getattr(library, name)
        procedure.argtypes, procedure.restype = arguments, None
    return library


def address(tensor: torch.Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """The tensor's memory, once it is known to be what the kernel will take it for. C++ checks nothing."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(f"Expected a dense {dtype} tensor of {shape}, not {tensor.dtype} of {tuple(tensor.shape)}.")
    return tensor.data_ptr()
