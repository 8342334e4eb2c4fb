"""Running out of memory in a step. The step changes nothing, so it can be tried again with more room or less work."""

import torch

from quartet_server.wire.errors import ServingError

CALM_STEPS = 32


class StepOutOfMemoryError(Exception):
    """A step ran out of memory, and left its requests as they were."""


def is_out_of_memory(error: Exception) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def out_of_memory() -> ServingError:
    return ServingError(503, "The worker ran out of memory for this request. Send it again.", code="out_of_memory")


class Throttle:
    """A bound on a batch's size, which is halved when memory runs out and doubles again while it does not."""

    def __init__(self) -> None:
        self.limit = 1 << 30
        self._calm = 0

    def halve(self, size: int) -> bool:
        """False if a batch of this size cannot be smaller."""
        self.limit, self._calm = max(1, size // 2), 0
        return size > 1

    def succeeded(self) -> None:
        self._calm += 1
        if self._calm % CALM_STEPS == 0:
            self.limit = min(2 * self.limit, 1 << 30)
