"""What this machine's GPUs can run. Nothing here imports Triton before it is known to be there."""

import ctypes
import logging
import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch

log = logging.getLogger(__name__)

PLAIN_VARIABLE = "QUARTET_PLAIN_CUDA"
"""The environment variable that, set to 1, has a GPU run plain torch in place of the Triton kernels."""

AMPERE = (8, 0)
ADA = (8, 9)
HOPPER = (9, 0)
_FIRST_DRIVERS = {12: 525, 13: 580}


def capability_of(device: torch.device) -> tuple[int, int]:
    """A plan can be made where there is no GPU. It is then for a Hopper."""
    return torch.cuda.get_device_capability(device) if torch.cuda.is_available() else HOPPER


def is_plain_by_choice() -> bool:
    return os.environ.get(PLAIN_VARIABLE) == "1"


def driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA that the node's driver runs, or None if no driver is on the loader's path."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def driver_problem(built_for: str | None, driver: tuple[int, int] | None) -> str | None:
    """Says why a torch that was built for this CUDA cannot use a GPU under this driver, and what to change."""
    if built_for is None:
        return "this torch was built without CUDA. Use the CUDA image, or set device: cpu."
    if driver is None:
        return (
            "NVIDIA's driver is not in the container. Give it a GPU, and the runtimeClassName that the cluster's GPU "
            "pods need, or set device: cpu."
        )
    major = int(built_for.partition(".")[0])
    if driver[0] >= major:
        return None
    newer = f"driver {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else "a newer driver"
    rebuild = f", or build the image with --build-arg CUDA={driver[0]}" if driver[0] in _FIRST_DRIVERS else ""
    cause = f"torch is built for CUDA {built_for}, and the driver runs only CUDA {driver[0]}.{driver[1]}."
    return f"{cause} Install {newer}{rebuild}."


@cache
def triton_problem(device: torch.device) -> str | None:
    """Says why the Triton kernels cannot run on this GPU, if they cannot. One is compiled and run to find out."""
    problem = _find_triton_problem(device)
    if problem and not is_plain_by_choice():
        log.warning("Plain torch runs in place of the Triton kernels, since %s", problem)
    return problem


def _find_triton_problem(device: torch.device) -> str | None:
    if is_plain_by_choice():
        return f"{PLAIN_VARIABLE} is set."
    capability = capability_of(device)
    if capability < AMPERE:
        return f"they need compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}."
    if not find_spec("triton"):
        return "Triton is not installed."
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and the image has neither gcc nor clang."
    try:
        from quartet_server.kernels.cuda import elementwise

        elementwise.gate(torch.ones(1, 2, device=device))
    except Exception as error:
        return f"Triton could not compile one ({' '.join(str(error).split())[:300]})."
    return None
