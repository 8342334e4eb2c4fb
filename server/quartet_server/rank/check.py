"""`quartet check`: says whether a model is served and what it needs, by the plan that pods make, without its weights.

The command runs this module with one worker's settings as JSON, and prints what it prints.
"""

import asyncio
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from quartet_server.contract.eviction import size_text
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import StageSettings, WorkerModel, WorkerSettings
from quartet_server.kernels.cuda.support import PLAIN_VARIABLE
from quartet_server.models.errors import LoadError
from quartet_server.models.failures import explain
from quartet_server.rank.plan import LoadPlan, inspect_model
from quartet_server.storage.download import Download
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import Hub
from quartet_server.wire.rank_messages import ModelProfile, Unsupported

NOT_SERVED_EXIT_CODE = 1
UNREADABLE_EXIT_CODE = 2

_COLUMNS = ("Role", "tensorParallel", "Weights", "Load", "Step", "Cache")
_ANY_GPU_BYTES = 80 << 30  # which only bounds an encoder's batch


async def fetch_all_but_weights(settings: WorkerSettings, model: WorkerModel) -> Path:
    """Returns the model's folder, with the headers of its shards. Raises a `LoadError` before those if it can."""
    download = Download(model.source, Hub(), lambda _: None)
    folder = await download.fetch_small_files()
    verdict = inspect_model(settings, model, folder, torch.device(settings.device))
    if isinstance(verdict, Unsupported):
        raise LoadError(verdict.reason)
    await download.fetch_weights({})
    return folder


def report(settings: WorkerSettings, model: WorkerModel, folder: Path) -> Iterator[str]:
    """Yields the lines that describe a model, with each role in a pod of its own."""
    rows: list[tuple[str, ...]] = []
    notes: dict[str, None] = {}
    for role in Role:
        alone = settings.model_copy(update={"role": role, "stages": {role: StageSettings()}})
        plan = LoadPlan(alone, model, folder, torch.device(settings.device))
        profile = plan.profile()
        if not profile.stages:
            continue
        if profile.card:
            context = f", with a context of {profile.kv.context:,} tokens" if profile.kv else ""
            yield f'"{model.name}" is served. Its task is {profile.card.task}{context}.'
        sizes = set.intersection(*(set(planned.part.tensor_parallel_sizes) for planned in plan.parts.values()))
        needs = map(size_text, (profile.weight_bytes, profile.loading_bytes, profile.working_bytes))
        rows.append((role.value, ", ".join(map(str, sorted(sizes))), *needs, _cache_text(profile)))
        notes |= dict.fromkeys(profile.notes)
    yield ""
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows, strict=True)]
    for row in (_COLUMNS, *rows):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    yield ""
    place = "each GPU" if settings.device == "cuda" else "a pod's memory, beside what the pod itself takes"
    yield f"Sizes are in {place}, at tensorParallel {settings.tensor_parallel}."
    yield "A load and a step take their share only while they run. The cache is that of one full context."
    yield from notes


def _cache_text(profile: ModelProfile) -> str:
    return size_text(profile.kv.pages_for(profile.kv.context) * profile.kv.page_bytes) if profile.kv else "none"


def main() -> int:
    os.environ[PLAIN_VARIABLE] = "1"  # which has the same sizes, and needs no GPU to say them
    settings = WorkerSettings.model_validate_json(sys.argv[1])
    settings = settings.model_copy(update={"memory": settings.memory.model_copy(update={"gpu_budget": _ANY_GPU_BYTES})})
    (model,) = settings.models
    try:
        print(*report(settings, model, asyncio.run(fetch_all_but_weights(settings, model))), sep="\n")
    except (SourceError, OSError) as error:
        print(error, file=sys.stderr)
        return UNREADABLE_EXIT_CODE
    except (LoadError, ImportError, ValueError) as error:
        print(f'"{model.name}" is not served. {error if isinstance(error, LoadError) else explain(error)}')
        return NOT_SERVED_EXIT_CODE
    return 0


if __name__ == "__main__":
    sys.exit(main())
