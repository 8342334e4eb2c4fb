"""The memory that a group of ranks has left, as a load sees it. Every rank calls each method together."""

import contextlib
import ctypes
import gc
import logging
import os
from collections.abc import Iterator

import torch

from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.team import Team
from quartet_server.models.checkpoint import LoadError
from quartet_server.worker import resources
from quartet_server.worker.sizing import Room, gibibytes

log = logging.getLogger(__name__)


@contextlib.contextmanager
def agreed(team: Team) -> Iterator[None]:
    """A failure on any rank is raised on all, so that they stay in step. The block itself must not talk to them."""
    problem = None
    try:
        yield
    except LoadError as error:
        problem = str(error)
    except Exception as error:
        log.exception("A model failed to load.")
        problem = f"{type(error).__name__}: {error}"
    if problem := next(filter(None, team.share(problem)), None):
        raise LoadError(problem)


class Meter:
    """A GPU is one rank's own. Of the pod's memory each group has an equal part, which its ranks share."""

    def __init__(self, team: Team, settings: WorkerSettings, device: torch.device) -> None:
        self._team = team
        self._settings = settings
        self._device = device
        self.promised = 0
        """This rank's pools, which take the host's memory only as they are used."""

    def counted(self, size: int) -> int:
        """What comes out of `room` when each rank takes its `size`."""
        return size if self._device.type == "cuda" else sum(self._team.share(size))

    def room(self) -> Room:
        return_freed_memory()
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            return Room(total, total - free)
        groups = self._settings.data_parallel
        front = resources.memory_used(os.getppid()) // groups if self._team.leads else 0
        used = self.counted(resources.memory_used(os.getpid()) + front + self.promised)
        return Room(resources.memory_budget() // groups, used)

    def require(self, name: str, size: int, purpose: str = "") -> None:
        """Refusing one model is better than having the pod killed with all of them."""
        size, room, role = self.counted(size), self.room(), self._settings.role
        with agreed(self._team):
            if size and size > room.free:
                on_gpu = self._device.type == "cuda"
                remedy = f"Raise {role}.tensorParallel" if on_gpu else f"Raise {role}.resources.limits.memory"
                raise LoadError(
                    f'Model "{name}" needs {gibibytes(size)} {purpose}on {role}, where {gibibytes(max(room.free, 0))} '
                    f"of {gibibytes(room.budget)} are free. {remedy}."
                )


def return_freed_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # glibc alone has it, and alone needs it
        ctypes.CDLL(None).malloc_trim(0)
