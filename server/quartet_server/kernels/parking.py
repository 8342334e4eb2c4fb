"""Parking weights: giving up their GPU memory while the host keeps a copy, from which they come back in one copy.

Only the storages are emptied and filled again. Every tensor, view and module stays as it was, in any format.
"""

import contextlib
import gc
import mmap
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType

import torch
from torch import Tensor, UntypedStorage

LEAST_BYTES = 64 << 10
"""Smaller storages stay on the device. They are few, and one may be a table that other models share."""


class HostCopy:
    """A copy of all the weights that an object refers to. They must not change, so it can be used again and again."""

    def __init__(self, owner: object, device: torch.device) -> None:
        storages = {storage.data_ptr(): storage for storage in _storages_of(owner, device)}.values()
        sizes = [storage.nbytes() for storage in storages]
        # torch's own pinned memory would be rounded up to a power of two, and never be given back.
        memory = torch.frombuffer(mmap.mmap(-1, max(1, sum(sizes)), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        if device.type == "cuda":
            _pin(memory, device)
            weakref.finalize(self, _unpin, memory).atexit = False
        self._copies = list(zip(storages, memory[: sum(sizes)].split(sizes), strict=True))
        for storage, copy in self._copies:
            copy.copy_(_bytes_of(storage))

    def park(self) -> None:
        for storage, _ in self._copies:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(len(copy))
            _bytes_of(storage).copy_(copy, non_blocking=True)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storages_of(owner: object, device: torch.device) -> Iterator[UntypedStorage]:
    """Follows an object's references, but none into a module or a class, whose objects are everyone's."""
    seen = {id(owner): owner}
    unvisited = [owner]
    while unvisited:
        holder = unvisited.pop()
        if isinstance(holder, Tensor):
            storage = holder.untyped_storage()
            if holder.device == device and storage.nbytes() >= LEAST_BYTES and storage.resizable():
                yield storage
        elif not isinstance(holder, type | ModuleType):
            for referent in holder.__closure__ or () if isinstance(holder, FunctionType) else gc.get_referents(holder):
                if id(referent) not in seen:
                    seen[id(referent)] = referent
                    unvisited.append(referent)


def _pin(memory: Tensor, device: torch.device) -> None:
    try:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0))
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # the thread's next kernel reports the error again, so let it be this
            torch.ones(1, device=device)
        raise


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
