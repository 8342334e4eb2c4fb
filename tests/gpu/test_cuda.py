"""The CUDA path, on tiny random checkpoints. Nothing here needs the network."""

import gc

import pytest
import torch

from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.sampling import SamplingRow, sample
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.transfer import download, upload
from quartet_server.wire.messages import Sampling
from tests.support.chat import check, question
from tests.support.deployment import serve
from tests.support.engine import Engine, generation, largest_error, load_decoder
from tests.support.families import FUSED, GENERIC, check_whisper, save_family
from tests.support.zoo import ZOO

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def backend(dtype=torch.float32):
    return select_backend(torch.device("cuda:0"), dtype, torch.float32)


@pytest.mark.parametrize("name", FUSED | GENERIC)
def test_logits_equal_transformers(tmp_path, name):
    model = save_family(tmp_path, name)
    assert largest_error(load_decoder(tmp_path, backend()), model) < 2e-3


@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.15), (torch.bfloat16, 1.2)])
def test_16_bit_logits_stay_near_transformers(tmp_path, name, dtype, tolerance):
    model = save_family(tmp_path, name, dtype=dtype)
    assert largest_error(load_decoder(tmp_path, backend(dtype)), model, kv_dtype=dtype) < tolerance


def test_graphs_give_back_their_memory_and_are_recorded_again(tmp_path):
    model, cuda = save_family(tmp_path, "llama"), backend()
    decoder = load_decoder(tmp_path, cuda)
    for _ in range(2):
        assert largest_error(decoder, model) < 2e-3
        torch.cuda.empty_cache()
        before, counted = torch.cuda.memory_reserved(), cuda.graphs.nbytes
        cuda.graphs.drop()
        gc.collect()
        torch.cuda.empty_cache()
        assert counted > 0 and torch.cuda.memory_reserved() < before


def test_a_step_ahead_is_queued_without_waiting_for_the_device(tmp_path):
    save_family(tmp_path, "llama")
    engine = Engine(load_decoder(tmp_path, backend()))
    engine.generator._chooser = TokenSampler(engine.generator._decoder, set())  # the tests' own reads every logit
    engine.start(0, generation([3, 4], 30, Sampling(1, 0.8, 0.9, 40, 0.01, 1.2, 0.1, 0.1)))
    engine.run(steps=5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.run(steps=10)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(engine.answer(0)) == 15


def test_tensors_cross_unchanged():
    for tensor in (torch.randn(10), torch.randn(1 << 20)):
        assert torch.equal(download(upload(tensor, torch.device("cuda:0")) * 2)(), tensor * 2)


def test_whisper_equals_transformers(tmp_path):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_whisper(tmp_path, backend())


def test_sampling_draws_what_it_draws_on_the_cpu():
    logits = 3 * torch.randn(8, 500, generator=torch.Generator().manual_seed(0))
    options = [Sampling(seed, seed / 4, 0.9, 40 * (seed % 2), 0.01, 1.2, 0.1, 0.1) for seed in range(8)]
    draws = [SamplingRow(one, [1, 2, 3, 3], 2) for one in options]
    assert sample(logits.cuda(), draws).tolist() == sample(logits, draws).tolist()


@pytest.mark.parametrize(
    "decode", [{"replicas": 1}, {"tensorParallel": 2}, {"dataParallel": 2}], ids=["one rank", "tensor", "data"]
)
def test_each_family_passes_through_separate_pods(tmp_path, zoo, decode):
    if torch.cuda.device_count() < max(decode.values()):
        pytest.skip("there is only one CUDA device")
    models = [zoo.model(name, kvCache={"size": "8Mi", "prefixSize": 0, "hostSize": "8Mi"}) for name in ZOO]
    spec = {"device": "cuda", "models": models, "visual": {"replicas": 1}, "prefill": {"replicas": 1}, "decode": decode}
    with serve(tmp_path, spec, {"NVIDIA_TF32_OVERRIDE": "0"}) as deployment:
        for name in ZOO:
            replies = [check(deployment, name, zoo[name], question(zoo[name])) for _ in range(2)]
            assert replies[1].usage.prompt_tokens_details.cached_tokens >= 256
