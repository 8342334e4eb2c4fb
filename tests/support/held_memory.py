"""Compares the memory that a pod predicts for a model's weights with what they take once they are loaded."""

import torch

from quartet_server.contract.settings import FolderSource, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.models.weights import Weights
from quartet_server.rank.plan import LoadPlan

MEMORY_TOLERANCE = 0.1


def mispredictions(bytes_by_role):
    """Keeps the roles whose predicted and held bytes are further apart than is allowed."""
    return {
        role: (predicted, held)
        for role, (predicted, held) in bytes_by_role.items()
        if abs(predicted - held) > MEMORY_TOLERANCE * held
    }


@torch.inference_mode()
def predicted_and_held(folder, roles=("visual", "audio", "prefill")):
    """Returns the predicted and the held bytes of each role that has a part of the model."""
    model = WorkerModel(name="m", source=FolderSource(path=str(folder)))
    found = {}
    for role in roles:
        settings = WorkerSettings(role=role, stages={role: {}}, device="cpu", models=[])
        plan = LoadPlan(settings, model, folder, torch.device("cpu"))
        held = sum(
            planned.part.load(Weights(planned.checkpoint, planned.backend, TensorParallelGroup())).weight_bytes
            for planned in plan.parts.values()
        )
        if plan.parts:
            found[role] = (plan.profile().weight_bytes, held)
    return found
