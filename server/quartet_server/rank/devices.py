"""Which GPU a rank takes, and why it cannot have one."""

import os
from typing import NamedTuple

import torch

from quartet_server.contract.settings import GPU_PLACES_VARIABLE, WorkerSettings
from quartet_server.kernels.cuda.support import driver_cuda_version, driver_problem


class NoGpuError(Exception):
    """The message says why the pod cannot compute on a GPU, and what to change."""


class TakenDevice(NamedTuple):
    device: torch.device
    is_shared: bool = False
    """Whether another pod's rank has the same GPU."""


def deal(place: int, places: int, visible: int) -> TakenDevice:
    """Deals the GPUs out to a machine's ranks in turn, and begins again when there are none left."""
    index = place % visible
    return TakenDevice(torch.device("cuda", index), is_shared=index + visible < places)


def take_device(settings: WorkerSettings, replica: int, rank: int) -> TakenDevice:
    """Makes this rank's device the current one, once a kernel has run on it."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return TakenDevice(torch.device("cpu"))
    refusal = f"{settings.role} is set to device: cuda, but"
    problem = driver_problem(torch.version.cuda, driver_cuda_version())
    if problem:
        raise NoGpuError(f"{refusal} {problem}")
    wanted = settings.ranks_per_pod
    visible = torch.cuda.device_count()
    if not visible:
        raise NoGpuError(f"{refusal} no CUDA device is visible. Give it a GPU, or set device: cpu.")
    if visible < wanted:
        raise NoGpuError(f"{settings.role} needs {wanted} GPUs for dataParallel x tensorParallel, and sees {visible}.")
    first_place, places = map(int, os.environ.get(GPU_PLACES_VARIABLE, f"0/{wanted}").split("/"))
    taken = deal(first_place + settings.place_of(replica, rank)[1], places, visible)
    try:
        torch.cuda.set_device(taken.device)
        torch.ones(1, device=taken.device).item()
    except RuntimeError as error:
        raise NoGpuError(f"{refusal} {taken.device} runs no kernel: {str(error).strip().splitlines()[0]}") from error
    return taken
