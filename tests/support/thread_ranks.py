"""A tensor-parallel group whose ranks are threads of the test's own process."""

import contextlib
import os
import socket
import threading

import torch

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.wire.channel import Channel
from tests.support.engine import Engine, load_decoder

TIMEOUT_SECONDS = 60


class _ThreadGroup(TensorParallelGroup):
    def __init__(self, rank, size, peers, barrier, board):
        super().__init__(rank, size, peers)
        self._barrier = barrier
        self._board = board

    def _exchange(self, value):
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def sum(self, tensor):
        return tensor.copy_(sum(self._exchange(tensor.clone())))

    def gather(self, tensor):
        return self._exchange(tensor.clone())

    def broadcast(self, tensor):
        return tensor.copy_(self._exchange(tensor.clone())[0])


@contextlib.contextmanager
def sharded_engine(folder, make_backend, size=2, **options):
    """Yields an `Engine` whose decoder is cut `size` ways. Its `decoders` has each rank's."""
    pairs = [socket.socketpair() for _ in range(1, size)]
    peers = [
        [Channel(os.dup(ours.fileno())) for ours, _ in pairs],
        *([Channel(theirs.detach())] for _, theirs in pairs),
    ]
    shared = (threading.Barrier(size, timeout=TIMEOUT_SECONDS), [None] * size)
    groups = [_ThreadGroup(rank, size, peers[rank], *shared) for rank in range(size)]
    decoders = [load_decoder(folder, make_backend(), group) for group in groups]
    for decoder in decoders:
        if decoder.backend.device.type == "cuda":
            decoder.backend.graphs = None  # a capture cannot hold an exchange between threads
    runners = []

    def runner_of(*sizes):
        runners.extend(
            ModelRunner(group, "model", shard, *sizes) for group, shard in zip(groups, decoders, strict=True)
        )
        return runners[0]

    @torch.inference_mode()
    def follow(group):
        with contextlib.suppress(ConnectionError):
            group.follow()

    engine = Engine(decoders[0], runner_of=runner_of, **options)
    engine.decoders = decoders
    engine.runners = runners
    for group in groups[1:]:
        threading.Thread(target=follow, args=(group,), daemon=True).start()
    try:
        yield engine
    finally:
        for ours, _ in pairs:
            with ours:
                ours.shutdown(socket.SHUT_RDWR)
