"""What a pod on a GPU would plan for a model at its full size, with no GPU and no weights."""

import json
import math

import pytest
import torch
import transformers

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import FolderSource, MemoryPolicy, WorkerModel, WorkerSettings
from quartet_server.kernels.cuda import support
from quartet_server.rank.plan import LoadPlan
from quartet_server.worker.residency import accounting, planner
from quartet_server.worker.residency.snapshot import MemoryUse, ModelSnapshot, PodSnapshot, State
from tests.support.zoo import save_tokenizer

CONTEXT_BYTES = 600 << 20
"""What the driver and CUDA's libraries take of a GPU before any model is there."""


def save_hollow(folder, config):
    """Saves a checkpoint whose file has a true header, and a hole for its tensors."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    header = {}
    size = 0
    for name, tensor in model.state_dict().items():
        end = size + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [size, end]}
        size = end
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + size)
    config.save_pretrained(folder)
    save_tokenizer(folder)


def kv_tokens(folder, gpu_mib, ranks=1, **model_fields):
    """Returns the tokens of the pool that a pod with only this model opens."""
    model = WorkerModel(name="m", source=FolderSource(path=str(folder)), **model_fields)
    stages = {"prefill": {}, "decode": {}}
    settings = WorkerSettings(role="decode", stages=stages, device="cuda", tensor_parallel=ranks, models=[model])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(support.PLAIN_VARIABLE, "1")  # which has the same sizes
        support.triton_problem.cache_clear()
        profile = LoadPlan(settings, model, folder, torch.device("cuda", 0)).profile()
        support.triton_problem.cache_clear()

    def pod_with(used, snapshot):
        memory = MemoryUse(gpu_mib << 20, used, host_budget=1 << 40, has_whole_gpu=True)
        return PodSnapshot(
            role=Role.DECODE, policy=MemoryPolicy(), now=0, memory=memory, base_bytes=CONTEXT_BYTES, models=(snapshot,)
        )

    absent = ModelSnapshot(settings=model, state=State.ABSENT, profile=profile)
    least_pool = accounting.least_pool(pod_with(CONTEXT_BYTES, absent), absent, profile)
    resident = ModelSnapshot(settings=model, state=State.RESIDENT, profile=profile, least_pool=least_pool)
    pool = planner.plan_pool(pod_with(CONTEXT_BYTES + profile.weight_bytes, resident), resident).pool
    used = CONTEXT_BYTES + profile.weight_bytes + profile.working_bytes + pool.pages * profile.kv.page_bytes
    assert used <= accounting.GPU_FILL * (gpu_mib << 20)
    return pool.pages * profile.kv.page_size
