"""Finds the build of the native kernels that suits this processor, and loads it."""

import hashlib
import logging
import threading
from functools import cache
from pathlib import Path

import torch

from quartet_server.kernels import cpu
from quartet_server.kernels.cpu.binding import Header, Kernels

_log = logging.getLogger(__name__)

HEADER_PATH = Path(__file__).parent / "src" / "api.h"

# The builds that a processor runs besides the baseline, best first, by torch's name for its capability.
_FASTER_BUILDS = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}

_parsing = threading.Lock()


def available() -> dict[str, Path]:
    """The builds that are installed and that this processor runs, best first.

    torch has already asked the processor, and lets `ATEN_CPU_CAPABILITY` lower the answer.
    """
    faster = _FASTER_BUILDS.get(torch.backends.cpu.get_cpu_capability(), [])
    builds = {}
    for instruction_set in (*faster, "baseline"):
        for folder in cpu.__path__:  # an editable install keeps the builds in another folder than the source
            path = Path(folder, f"libquartet_{instruction_set}.so")
            if path.exists():
                builds[instruction_set] = path
    return builds


@cache
def best() -> str | None:
    """The instruction set of the best available build, or None if the kernels were not built."""
    instruction_set = next(iter(available()), None)
    if instruction_set is None:
        _log.warning(
            "The native CPU kernels are missing, so the slower torch path runs. Reinstall with a C++ compiler."
        )
    return instruction_set


@cache
def load(instruction_set: str) -> Kernels:
    """Loads one of the available builds. Several can be loaded side by side."""
    with _parsing:  # two threads may come at once, and cffi refuses a struct that another parse of the header made
        header = _header()
    path = available()[instruction_set]
    kernels = Kernels(header, path)
    # In a source tree the header can change after the build, whose structs Python would then lay out wrongly.
    built_from = header.ffi.string(kernels.api.qt_header_digest()) if hasattr(kernels.api, "qt_header_digest") else b""
    if built_from.decode() != hashlib.sha256(HEADER_PATH.read_bytes()).hexdigest():
        raise RuntimeError(f"{path} was built from another version of {HEADER_PATH.name}. Rebuild the native kernels.")
    return kernels


@cache
def _header() -> Header:
    return Header(HEADER_PATH.read_text(encoding="utf-8"))
