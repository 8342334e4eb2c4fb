"""Bytes on their way to a GPU and from it: hand-offs, weights, offloaded prefixes, and what happens when it is full."""

from importlib.util import find_spec

import pytest
import torch

from quartet_server.engine.connector.endpoint import Endpoint
from quartet_server.engine.oom import is_out_of_memory
from quartet_server.kernels import parking, transfer
from quartet_server.kernels.cuda.support import driver_cuda_version, driver_problem, triton_problem
from quartet_server.kernels.parking import HostCopy
from tests.support.engine import Engine, generation, largest_error, load_decoder, random_prompt
from tests.support.families import save_family
from tests.support.handoffs import hand_off
from tests.support.paths import TOLERANCE, error_of


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_a_hand_off_gives_transformers_logits(tmp_path, device, make_backend, monkeypatch, transport):
    if transport == "nixl" and not (find_spec("nixl_cu13") or find_spec("nixl_cu12")):
        pytest.skip("NIXL is not installed")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    model = save_family(tmp_path, "llama")
    decoder = load_decoder(tmp_path, make_backend(step_tokens=100))
    prefill, decode = (Engine(decoder, endpoint=Endpoint(device, transport=transport)) for _ in range(2))
    prefill.runners[0].connector.endpoint.block_bytes = 16 << 10
    for request_id, length in enumerate([1, 700, 301]):
        hand_off(prefill, decode, request_id, generation(random_prompt(length)))
        assert error_of(decode, request_id, model, random_prompt(length)) < TOLERANCE
    assert not decode.generator.stats.notes


def test_a_large_weight_arrives_whole_through_the_pinned_buffers(device, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 300_000)
    weight = torch.randn(1001, 3000)[:, 5:1500]
    assert torch.equal(transfer.upload_weight(weight, device, torch.bfloat16).cpu(), weight.bfloat16())


@torch.inference_mode()
def test_parked_weights_leave_the_gpu_and_come_back_the_same(tmp_path, device, make_backend, monkeypatch):
    monkeypatch.setattr(parking, "LEAST_BYTES", 1024)
    model = save_family(tmp_path, "mixtral")
    decoder = load_decoder(tmp_path, make_backend())
    copy = HostCopy(decoder, device)
    allocated = torch.cuda.memory_allocated() if device.type == "cuda" else None
    copy.park()
    assert allocated is None or allocated - torch.cuda.memory_allocated() > 0.85 * decoder.weight_bytes
    copy.restore()
    assert largest_error(decoder, model) < TOLERANCE


def test_offloading_a_prefix_takes_no_memory_on_the_gpu(tmp_path, gpu, make_backend):
    save_family(tmp_path, "llama")
    (runner,) = Engine(load_decoder(tmp_path, make_backend()), host_tokens=8192).runners
    pages = list(range(runner.pages))
    torch.cuda.reset_peak_memory_stats()
    with torch.inference_mode():
        runner.spill(pages, pages)
        runner.fetch(pages, pages)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_the_drivers_own_lack_of_memory_is_recognised(gpu):
    with pytest.raises(RuntimeError) as refusal:
        torch.cuda.check_error(2)  # cudaErrorMemoryAllocation, which passes torch's allocator by
    assert is_out_of_memory(refusal.value)


def test_this_machines_driver_and_compiler_are_found(gpu):
    assert driver_problem(torch.version.cuda, driver_cuda_version()) is None
    assert triton_problem(gpu) is None
