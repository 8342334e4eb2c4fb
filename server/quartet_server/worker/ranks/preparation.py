"""Fetching a model's files, and having a rank find out from them what the model needs."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from quartet_server.contract.settings import HubSource
from quartet_server.runtime import heap
from quartet_server.storage.download import commit_of, fetch
from quartet_server.wire import rank_messages
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import ModelProfile
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.residency.entry import ModelEntry

LOAD_SECONDS = 300
"""A rank that reads a model's files counts as stalled only after this long."""


async def prepare(model: ModelEntry, replicas: Sequence[DataParallelReplica]) -> ModelProfile:
    """Fetches the model's files, and returns its profile."""
    folder = await _fetch(model)
    try:
        with model.inspection():
            try:
                return await _read_profile(model, folder, replicas)
            except ServingError as error:
                if error.code != "worker_lost":
                    raise
                return await _read_profile(model, folder, replicas)  # one lost rank may be chance
    finally:
        heap.trim()


async def _fetch(model: ModelEntry) -> Path:
    """Fetches the model's files, at the commit that all pods agree on if there is one by the end."""
    source = model.settings.source
    if isinstance(source, HubSource) and model.settings.commit:
        source = source.model_copy(update={"revision": model.settings.commit})
    try:
        folder = await asyncio.to_thread(fetch, source, lambda share: None)
    finally:
        model.note_download(None)
    model.note_files(folder, commit_of(source, folder))
    agreed_commit = model.settings.commit  # the settings may have changed during the download
    if model.commit and agreed_commit not in (None, model.commit, getattr(source, "revision", None)):
        return await _fetch(model)  # the branch has moved, and another pod fetched it first
    return folder


async def _read_profile(model: ModelEntry, folder: Path, replicas: Sequence[DataParallelReplica]) -> ModelProfile:
    # The pod's own size is measured next, so all replicas must be up. The one that gets the job is awaited last.
    for replica in reversed(replicas):
        await replica.up.wait()
    with replicas[0].job() as job:
        job.extra_stall_seconds = LOAD_SECONDS
        job.send(rank_messages.InspectModel(job.id, model.settings.model_dump_json(), str(folder)))
        return await job.next(ModelProfile)
