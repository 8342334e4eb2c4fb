"""Running out of memory in a step. The step changes nothing, so it can be tried again with more room or less work."""

import re

import torch

from quartet_server.wire.errors import ServingError

UNLIMITED = 1 << 30
STEPS_BEFORE_DOUBLING = 32

# In the words of torch's CPU allocator; of the driver, which Triton and NCCL pass on; and of cuBLAS and cuDNN.
_ALLOCATION_FAILURES = re.compile(r"can't allocate memory|out of memory|OUT_OF_MEMORY|_ALLOC(ATION)?_FAILED")


class StepOutOfMemoryError(Exception):
    """A step ran out of memory, and left its requests as they were."""


def is_out_of_memory(error: Exception) -> bool:
    """Tells whether an allocation failed. Only torch's CUDA allocator has an error class of its own for that."""
    says_so = isinstance(error, RuntimeError) and _ALLOCATION_FAILURES.search(str(error)) is not None
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def out_of_memory() -> ServingError:
    """Returns the error that a client gets when there is no memory for its request."""
    return ServingError(503, "The worker ran out of memory for this request. Send it again.", code="out_of_memory")


class BatchLimit:
    """A bound on a batch's size, which is halved when memory runs out and doubles again while steps succeed."""

    def __init__(self) -> None:
        self.size = UNLIMITED
        self._successes = 0

    def halve(self, failed_size: int) -> None:
        """Lowers the bound to half the size of a batch that failed, but never below one."""
        self.size = max(1, failed_size // 2)
        self._successes = 0

    def record_success(self) -> None:
        self._successes += 1
        if self._successes % STEPS_BEFORE_DOUBLING == 0:
            self.size = min(2 * self.size, UNLIMITED)
