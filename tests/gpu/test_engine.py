"""The engine on the CUDA path, in the test's own process, with tiny random checkpoints and no network."""

import contextlib
import gc

import pytest
import torch

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.sampling import SamplingRow, sample
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.transfer import download, upload
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Failure, Sampling, Tokens
from tests.support.engine import generation, largest_error, load_decoder
from tests.support.families import FUSED, GENERIC, check_whisper, save_family


def every_sampling_option(seed, temperature, top_k):
    return Sampling(seed, temperature, 0.9, top_k, 0.01, 1.2, 0.1, 0.1)


@contextlib.contextmanager
def waits_forbidden(device):
    """Makes torch raise whenever the host waits for the GPU. The CPU has nothing to wait for."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", FUSED | GENERIC)
def test_logits_equal_transformers(tmp_path, make_backend, name):
    model = save_family(tmp_path, name)
    assert largest_error(load_decoder(tmp_path, make_backend()), model) < 2e-3


@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.15), (torch.bfloat16, 1.2)])
def test_16_bit_logits_stay_near_transformers(tmp_path, make_backend, name, dtype, tolerance):
    model = save_family(tmp_path, name, dtype=dtype)
    assert largest_error(load_decoder(tmp_path, make_backend(dtype)), model, kv_dtype=dtype) < tolerance


def test_graphs_give_back_their_memory_and_are_recorded_again(tmp_path, device, make_backend):
    if device.type != "cuda":
        pytest.skip("only a GPU has CUDA graphs and their memory pool")
    model = save_family(tmp_path, "llama")
    backend = make_backend()
    decoder = load_decoder(tmp_path, backend)
    for _ in range(2):
        assert largest_error(decoder, model) < 2e-3
        torch.cuda.empty_cache()
        reserved_with_graphs = torch.cuda.memory_reserved()
        assert backend.graphs.nbytes > 0

        backend.graphs.drop()
        gc.collect()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < reserved_with_graphs


def test_an_overlapped_step_is_queued_without_waiting_for_the_device(tmp_path, device, make_backend):
    save_family(tmp_path, "llama")
    decoder = load_decoder(tmp_path, make_backend())
    runner = ModelRunner(TensorParallelGroup(), "model", decoder, torch.float32, 128)
    events = []
    # The tests' `Engine` will not do here, since it copies every logit to the host, which waits.
    generator = Generator(
        runner,
        SchedulerConfig(64, 128),
        TokenSampler(decoder, set()),
        lambda _, event: events.append(event),
        ModelHistory(),
    )

    def run(steps):
        for _ in range(steps):
            generator.admit()
            generator.step()

    request = generation([3, 4], 30, every_sampling_option(seed=1, temperature=0.8, top_k=40))
    with torch.inference_mode():
        generator.start(0, request, Handoff.NONE)
        run(steps=5)
        with waits_forbidden(device):
            run(steps=10)
    assert not any(isinstance(event, Failure) for event in events)
    assert sum(len(event.ids) for event in events if isinstance(event, Tokens)) == 15


def test_tensors_cross_unchanged(device):
    # The larger one takes the side stream.
    for tensor in (torch.randn(10), torch.randn(1 << 20)):
        arrived = download(upload(tensor, device) * 2)
        assert torch.equal(arrived(), tensor * 2)


def test_whisper_equals_transformers(tmp_path, make_backend):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_whisper(tmp_path, make_backend())


def test_sampling_gives_the_tokens_that_it_gives_on_the_cpu(device):
    logits = 3 * torch.randn(8, 500, generator=torch.Generator().manual_seed(0))
    options = [every_sampling_option(seed, temperature=seed / 4, top_k=40 * (seed % 2)) for seed in range(8)]
    rows = [SamplingRow(sampling, [1, 2, 3, 3], 2) for sampling in options]
    assert sample(logits.to(device), rows).tolist() == sample(logits, rows).tolist()
