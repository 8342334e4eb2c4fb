"""Starting a rank: it takes its device, joins its tensor-parallel group, and then leads or follows."""

import datetime
import os
import socket
import threading
from typing import NoReturn

import torch
import transformers

from quartet_server.contract.settings import TOKEN_VARIABLE, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.connector.endpoint import Endpoint
from quartet_server.engine.connector.nixl import NixlUnavailableError
from quartet_server.rank.devices import NoGpuError, take_device
from quartet_server.rank.exit_on_failure import exit_on_failure
from quartet_server.rank.loader import Loader
from quartet_server.rank.loop import RankLoop
from quartet_server.rank.profiling import RankProfiler
from quartet_server.wire.channel import Channel
from quartet_server.wire.frames import frame
from quartet_server.wire.rank_messages import Refused, Setup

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
    tp_group = _join_group(setup, rank, settings.tensor_parallel, device)
    fetches = socket.socket(fileno=setup.fetches)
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


def _join_group(setup: Setup, rank: int, size: int, device: torch.device) -> TensorParallelGroup:
    tp_group = TensorParallelGroup(rank, size, [Channel(fd) for fd in setup.peers])
    if size > 1:
        on_gpu = device.type == "cuda"
        torch.distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=torch.distributed.FileStore(f"/proc/self/fd/{setup.rendezvous}", size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
    return tp_group
