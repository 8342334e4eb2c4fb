"""Fetching a model's files, and having a rank find out from them what the model needs."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from quartet_server.contract.settings import RemoteSource
from quartet_server.runtime import heap
from quartet_server.storage.background import DownloadThread
from quartet_server.storage.download import Download
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import Hub
from quartet_server.storage.progress import DownloadProgress
from quartet_server.wire import rank_messages
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import Inspected, ModelProfile, Unsupported, WeightsNeeded
from quartet_server.worker.nodes.followers import FollowerPods
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.residency.entry import ModelEntry

LOAD_SECONDS = 300
"""A rank that reads a model's files counts as stalled only after this long."""

KEEP_PARTIAL_FILES_SECONDS = 10
"""A removed model's partial files stay this long. A model that was only changed has gone on with them by then."""


@functools.cache
def downloads() -> tuple[DownloadThread, Hub]:
    """What all the downloads of this process share."""
    return DownloadThread(), Hub()


async def prepare(model: ModelEntry, replicas: Sequence[DataParallelReplica], followers: FollowerPods) -> ModelProfile:
    """Fetches the model's files, at the commit that all pods agree on if there is one, and returns its profile."""
    thread, hub = downloads()
    source = model.settings.source
    if isinstance(source, RemoteSource) and model.settings.commit:
        source = source.model_copy(update={"revision": model.settings.commit})
    note_progress = functools.partial(_note_progress, model, {})
    download = Download(source, hub, functools.partial(note_progress, 0))

    async def fetch_weights(prefixes: dict[str, list[str]] | None) -> None:
        """The group's other pods download at the same time. Whatever stops one shows when the model is loaded."""
        elsewhere = asyncio.create_task(followers.fetch(source, download.commit, prefixes, on_progress=note_progress))
        try:
            await thread.run(download.fetch_weights(prefixes))
            with contextlib.suppress(ServingError):
                await elsewhere
        finally:
            elsewhere.cancel()

    try:
        folder = await thread.run(download.fetch_small_files())
        agreed_commit = model.settings.commit  # the settings may have changed during the download
        if download.commit and agreed_commit not in (None, download.commit, getattr(source, "revision", None)):
            return await prepare(model, replicas, followers)  # the branch has moved, and another pod fetched it first
        model.note_files(folder, download.commit if download.is_final else None)  # a commit that is noted is pinned
        profile = await _judge_and_fetch(model, folder, download, replicas, fetch_weights)
        if not download.is_final and model.settings.commit not in (None, download.commit):
            return await prepare(model, replicas, followers)
        model.note_files(folder, download.commit)
        await thread.run(download.finish())
    except asyncio.CancelledError:
        thread.run_later(KEEP_PARTIAL_FILES_SECONDS, download.discard_partial_files)
        raise
    except ServingError as error:
        if not isinstance(error, SourceError) or error.outlook != "passing":
            model.note_download(None)
        raise
    finally:
        heap.trim()
    model.note_download(None)
    return profile


async def catch_up(model: ModelEntry, profile: ModelProfile, followers: FollowerPods) -> None:
    """Has any pod that has joined the group since the model was prepared fetch its files."""
    if followers:
        try:
            note_progress = functools.partial(_note_progress, model, {})
            await followers.fetch(model.settings.source, model.commit, profile.prefixes, on_progress=note_progress)
        finally:
            model.note_download(None)


def _note_progress(
    model: ModelEntry, by_node: dict[int, DownloadProgress], node: int, latest: DownloadProgress
) -> None:
    """Shows the sum over the group's pods. The last try's stays on show until this one has caught up with it."""
    by_node[node] = latest
    arrived, total = map(sum, zip(*by_node.copy().values(), strict=True))
    shown = model.download or DownloadProgress()
    model.note_download(DownloadProgress(max(shown.arrived, arrived), total or shown.total))


async def _judge_and_fetch(
    model: ModelEntry,
    folder: Path,
    download: Download,
    replicas: Sequence[DataParallelReplica],
    fetch_weights: Callable[[dict[str, list[str]] | None], Awaitable[None]],
) -> ModelProfile:
    """Has a rank judge the model's small files, fetches the weights that it asks for, and returns the profile."""
    answer = await _inspect(model, folder, replicas)
    if isinstance(answer, WeightsNeeded):
        await fetch_weights(answer.prefixes)
        answer = await _inspect(model, folder, replicas)
    if isinstance(answer, WeightsNeeded):  # the shards hold tensors that their index leaves out
        await fetch_weights(None)
        answer = await _inspect(model, folder, replicas)
        answer = replace(answer, prefixes=None) if isinstance(answer, ModelProfile) else answer
    if isinstance(answer, WeightsNeeded):
        raise SourceError(f"Some of the weights' files are missing from {folder}. Copy the model again.")
    if isinstance(answer, Unsupported):
        # A commit never changes, while a folder may yet get its files.
        raise SourceError(answer.reason, "final" if download.is_final else "lasting")
    return answer


async def _inspect(
    model: ModelEntry, folder: Path, replicas: Sequence[DataParallelReplica]
) -> ModelProfile | WeightsNeeded | Unsupported:
    with model.inspection():
        try:
            return await _ask_a_rank(model, folder, replicas)
        except ServingError as error:
            if error.code != "worker_lost":
                raise
            return await _ask_a_rank(model, folder, replicas)  # one lost rank may be chance


async def _ask_a_rank(
    model: ModelEntry, folder: Path, replicas: Sequence[DataParallelReplica]
) -> ModelProfile | WeightsNeeded | Unsupported:
    # The pod's own size is measured next, so all replicas must be up. The one that gets the job is awaited last.
    for replica in reversed(replicas):
        await replica.up.wait()
    async with replicas[0].gate.loading():
        with replicas[0].job() as job:
            job.extra_stall_seconds = LOAD_SECONDS
            job.send(rank_messages.InspectModel(job.id, model.settings.model_dump_json(), str(folder)))
            answer: Inspected = await job.next(ModelProfile, WeightsNeeded, Unsupported)
    return answer
