"""Compares the memory that a pod predicts for a model's weights with what they take once they are loaded."""

import torch

from quartet_server.contract.settings import FolderSource, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.models.weights import Weights
from quartet_server.rank.plan import LoadPlan

MEMORY_TOLERANCE = 0.1


@torch.inference_mode()
def mispredictions(folder, roles=("visual", "audio", "prefill")):
    """Returns the predicted and the held bytes of each role for which they are further apart than is allowed."""
    model = WorkerModel(name="m", source=FolderSource(path=str(folder)))
    found = {}
    for role in roles:
        settings = WorkerSettings(role=role, stages={role: {}}, device="cpu", models=[])
        plan = LoadPlan(settings, model, folder, torch.device("cpu"))
        held = sum(
            planned.part.load(Weights(planned.checkpoint, planned.backend, TensorParallelGroup())).weight_bytes
            for planned in plan.parts.values()
        )
        predicted = plan.profile().weight_bytes
        if abs(predicted - held) > MEMORY_TOLERANCE * held:
            found[role] = (predicted, held)
    return found
