"""Which GPU a rank takes, what it says when it can have none, and what runs on an old one."""

import pytest
import torch

from quartet_operator.local.adapt import find_folder, gpu_places
from quartet_operator.plan import worker_groups
from quartet_operator.spec.resource import Spec
from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.oom import is_out_of_memory
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.cuda import support
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.reference import TorchBackend
from quartet_server.rank import devices
from quartet_server.rank.devices import NoGpuError, take_device

SETTINGS = WorkerSettings(role="decode", stages={"decode": {}}, device="cuda", models=[])


@pytest.fixture
def machine(monkeypatch):
    """Gives a function that makes torch see so many GPUs under a driver."""

    def have(gpus=1, driver=(13, 0), capability=(9, 0)):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(devices, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
        support.triton_problem.cache_clear()

    yield have
    support.triton_problem.cache_clear()


@pytest.mark.parametrize(
    ("driver", "gpus", "words"),
    [
        ((12, 4), 1, r"built for CUDA 13\.0, .* only CUDA 12\.4\. Install driver 580 or later, or .* CUDA=12\."),
        ((11, 8), 1, r"only CUDA 11\.8\. Install driver 580 or later\.$"),
        (None, 0, "driver is not in the container.*runtimeClassName"),
        ((13, 1), 0, "no CUDA device is visible"),
    ],
)
def test_a_refusal_names_the_cause_and_the_remedy(machine, driver, gpus, words):
    machine(gpus, driver)
    with pytest.raises(NoGpuError, match=words):
        take_device(SETTINGS, 0, 0)


@pytest.mark.parametrize(("gpus", "expected"), [(8, "0 1 2 3 4"), (4, "0s 1 2 3 0s"), (2, "0s 1s 0s 1s 0s")])
def test_the_pods_of_one_machine_are_dealt_its_gpus(machine, monkeypatch, gpus, expected):
    machine(gpus)
    roles = {"visual": {}, "audio": {"device": "cpu"}, "prefill": {"tensorParallel": 2}, "decode": {"replicas": 2}}
    groups = worker_groups(Spec.model_validate({"models": [{"uri": "hf://a/b"}], **roles}), find_folder)
    taken = []
    for (role, _), variables in gpu_places(groups).items():
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        taken += [take_device(groups[role].settings, 0, rank) for rank in range(groups[role].gpus_per_pod)]
    assert " ".join(f"{device.index}{'s' * is_shared}" for device, is_shared in taken) == expected


def test_a_gpu_before_ampere_runs_plain_torch_in_float16(machine):
    machine(capability=(7, 5))
    device = torch.device("cuda", 0)
    backend = select_backend(device, None, torch.bfloat16, narrowing=Narrowing.INT8)
    assert type(backend) is TorchBackend
    assert backend.dtype == backend.kv_dtype == torch.float16
    assert not backend.multiplies_fp8
    assert "this GPU has 7.5" in support.triton_problem(device)
    assert select_backend(device, torch.bfloat16, torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_each_librarys_lack_of_memory_is_recognised(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(ValueError(message))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
