"""CUDA streams. torch hands out 32 of each priority in turn, so two callers that ask for a new one may get the same."""

import threading
from functools import cache

import torch

STREAMS_PER_PRIORITY = 32
_HIGH_PRIORITY = -1

_lock = threading.Lock()
_leased: set[int] = set()


@cache
def shared_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """The stream for one kind of work that runs beside the steps. It is never one that is leased."""
    return torch.cuda.Stream(device)


def lease_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Returns a stream that nobody else uses until it is given back, or None if all are taken."""
    with _lock:
        for _ in range(STREAMS_PER_PRIORITY):
            stream = torch.cuda.Stream(device, _HIGH_PRIORITY)
            if stream.cuda_stream not in _leased:
                _leased.add(stream.cuda_stream)
                return stream
    return None


def give_back(stream: torch.cuda.Stream) -> None:
    _leased.discard(stream.cuda_stream)
