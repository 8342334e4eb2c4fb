"""Freeing a model's optional memory: its KV pool with the prefixes in it, its embeddings, and the allocator's cache."""

import asyncio
import logging

from quartet_server.worker.residency.entry import ModelEntry, Ranks, State

log = logging.getLogger(__name__)

RELEASE_SECONDS = 5


async def release(model: ModelEntry, ranks: Ranks) -> int:
    """The bytes that were seen to be freed. It never waits for a request, and never unloads the model."""
    if not model.releasing:
        if model.state is not State.RESIDENT or model.holds or not any(ranks.optional_bytes(model)):
            return 0
        size, _ = ranks.optional_bytes(model)
        model.pool = None  # a request from now on has it built again, behind this release on the inference thread
        model.release = asyncio.ensure_future(_run(model, ranks, size))
    assert model.release is not None
    try:
        async with asyncio.timeout(RELEASE_SECONDS):
            return await asyncio.shield(model.release)
    except TimeoutError:
        log.warning('Releasing the memory of model "%s" has taken over %g seconds.', model.name, RELEASE_SECONDS)
        return 0


async def _run(model: ModelEntry, ranks: Ranks, size: int) -> int:
    await ranks.release(model)
    return size
