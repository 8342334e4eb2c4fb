"""How the blocks of one fetch travel. Each transport lends its caller a vector of bytes for a block, and moves that."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from quartet_server.wire.fetch import Connection


class Sender(Protocol):
    def sending(self, size: int) -> contextlib.AbstractContextManager[Tensor]:
        """Lends a buffer to fill, and sends it when the block is left."""

    def finish(self) -> None:
        """Follows the last block."""


class Receiver(Protocol):
    def receiving(self, size: int) -> contextlib.AbstractContextManager[Tensor]:
        """Waits for the next block, and lends the buffer that holds it."""

    def finish(self) -> None:
        """Follows the last block. Until it has returned, no block is known to be sound."""


class TcpTransport:
    """Blocks are the body of the reply. The socket's own flow control is the backpressure."""

    def __init__(self, connection: Connection, device: torch.device) -> None:
        self._connection = connection
        self._pinned = device.type == "cuda"
        self._buffer = torch.empty(0, dtype=torch.uint8)

    @contextlib.contextmanager
    def sending(self, size: int) -> Iterator[Tensor]:
        buffer = self._lend(size)
        yield buffer
        self._connection.send(buffer.numpy().data)

    @contextlib.contextmanager
    def receiving(self, size: int) -> Iterator[Tensor]:
        buffer = self._lend(size)
        self._connection.receive_into(buffer.numpy().data)
        yield buffer

    def finish(self) -> None:
        pass

    def _lend(self, size: int) -> Tensor:
        if len(self._buffer) < size:
            self._buffer = torch.empty(size, dtype=torch.uint8, pin_memory=self._pinned)
        return self._buffer[:size]
