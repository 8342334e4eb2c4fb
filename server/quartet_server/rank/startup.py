"""Starting a rank: it takes its device, joins its tensor-parallel group, and then leads or follows."""

import datetime
import os
import socket
import threading
from typing import NoReturn

import torch
import transformers
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from quartet_server.contract.settings import TOKEN_VARIABLE, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.distributed.meeting import Met, join_rank_zero, receive_ranks
from quartet_server.engine.connector.endpoint import Endpoint
from quartet_server.engine.connector.nixl import NixlUnavailableError
from quartet_server.rank.devices import NoGpuError, take_device
from quartet_server.rank.exit_on_failure import exit_on_failure
from quartet_server.rank.loader import Loader
from quartet_server.rank.loop import RankLoop
from quartet_server.rank.profiling import RankProfiler
from quartet_server.wire.channel import Channel
from quartet_server.wire.frames import frame
from quartet_server.wire.nodes import Meeting
from quartet_server.wire.rank_messages import InOnePod, Refused, Setup

# A collective never times out in practice. The worker judges what hangs, since it knows when a load is under way.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=1)


def serve(setup: Setup, replica: int, rank: int, parent: Channel) -> None:
    """Runs this rank until the process ends. `replica` is its group's index among the pod's data-parallel replicas."""
    transformers.logging.disable_progress_bar()
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    settings = WorkerSettings.model_validate_json(setup.settings)
    try:
        device, is_shared = take_device(settings, replica, rank)
        endpoint = Endpoint(device, os.environ[TOKEN_VARIABLE], settings.kv_transport)
    except (NoGpuError, NixlUnavailableError) as error:
        _refuse(parent, str(error))
    fetches = socket.socket(fileno=setup.fetches)
    size = settings.tensor_parallel
    # torch does not keep a store's Python object alive, so this function does.
    peers, store = _meet(setup.meeting, rank, size, fetches)
    tp_group = TensorParallelGroup(rank, size, peers)
    if size > 1:
        _join_process_group(store, rank, size, device)
    threading.Thread(target=exit_on_failure()(endpoint.listen), args=(fetches,), name="fetches", daemon=True).start()
    # Followers need these two as well, for the calls that the leader broadcasts.
    loader = Loader(tp_group, settings, device, endpoint)
    profiler = RankProfiler(tp_group, device, is_shared)
    with torch.inference_mode():
        if not tp_group.leads:
            tp_group.follow()
        loop = RankLoop(settings, loader, profiler, parent, on_gpu=device.type == "cuda")
        threading.Thread(target=exit_on_failure()(loop.listen), name="listen", daemon=True).start()
        loop.run()


def _refuse(parent: Channel, reason: str) -> NoReturn:
    parent.send(frame(Refused(reason)))
    while True:  # or the parent might see this rank's exit before it has read the reason
        threading.Event().wait()


def _meet(meeting: InOnePod | Meeting, rank: int, size: int, worker: socket.socket) -> Met:
    if isinstance(meeting, InOnePod):
        store = FileStore(f"/proc/self/fd/{meeting.rendezvous}", size)
        return [Channel(fd) for fd in meeting.peers], store
    if rank == 0:
        return receive_ranks(size, worker, _COLLECTIVE_TIMEOUT)
    return join_rank_zero(meeting, rank, os.environ[TOKEN_VARIABLE])


def _join_process_group(store: Store, rank: int, size: int, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=_COLLECTIVE_TIMEOUT,
        device_id=device if on_gpu else None,
    )
