"""The engine on the CUDA path, in the test's own process, with tiny random checkpoints and no network."""

import contextlib

import pytest
import torch

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.sampling import SamplingRow, sample
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels import choice
from quartet_server.kernels.backend import Attention, KvShape, Projection
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cuda.support import ADA, capability_of
from quartet_server.kernels.fp8 import FP8
from quartet_server.kernels.transfer import download, upload
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Failure, Sampling, Tokens
from tests.support.engine import (
    Engine,
    generation,
    largest_error,
    load_decoder,
    random_prompt,
    reference_logits,
    torch_backend,
)
from tests.support.families import FUSED, GENERIC, check_whisper, check_whisper_alignment, save_family
from tests.support.fp8 import in_fp8_rows
from tests.support.pools import make_batch, scattered_pool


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


def mean_error(decoder, model, kv_dtype):
    """Returns the root mean square of how far our logits are from the model's, and the tokens that gave them."""
    engine = Engine(decoder, kv_dtype=kv_dtype)
    prompts = [random_prompt(length) for length in (2, 31, 64, 130, 257, 300)]
    for request_id, prompt in enumerate(prompts):
        engine.start(request_id, generation(prompt, 8))
    engine.run()
    texts = [(prompt, engine.answer(request_id)) for request_id, prompt in enumerate(prompts)]
    ours = torch.cat([torch.stack(engine.logits[request_id]) for request_id in range(len(prompts))])
    return root_mean_square(ours - logits_of(model, texts)), texts


def logits_of(model, texts):
    return torch.cat([reference_logits(model, prompt, answer).float() for prompt, answer in texts])


def root_mean_square(errors):
    return float(errors.square().mean().sqrt())


def misread_the_last_key(monkeypatch):
    """Plants a fault of the kind that an index which is off by one makes."""
    slots = Batch.slots.func
    monkeypatch.setattr(Batch, "slots", property(lambda batch: slots(batch) ^ (batch.most_rows == 1)))


@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_logits_are_as_near_as_transformers_own_in_16_bits(tmp_path, make_backend, monkeypatch, name, dtype):
    model = save_family(tmp_path, name, dtype=dtype)
    error, texts = mean_error(load_decoder(tmp_path, make_backend(dtype)), model, dtype)
    narrow_model = type(model).from_pretrained(tmp_path, dtype=dtype)
    tolerance = 2 * root_mean_square(logits_of(narrow_model, texts) - logits_of(model, texts))
    assert error < tolerance
    misread_the_last_key(monkeypatch)
    assert not mean_error_or_infinity(load_decoder(tmp_path, make_backend(dtype)), model, dtype) < tolerance


def mean_error_or_infinity(*arguments):
    """A key that was never written may be NaN, which fails its request."""
    try:
        return mean_error(*arguments)[0]
    except AssertionError:
        return torch.inf


def test_fp8_kv_gives_the_logits_that_it_gives_in_plain_torch(tmp_path, make_backend):
    model = save_family(tmp_path, "llama")
    rounding_error, _ = mean_error(load_decoder(tmp_path, torch_backend()), model, FP8)
    error, _ = mean_error(load_decoder(tmp_path, make_backend()), model, FP8)
    assert error == pytest.approx(rounding_error, rel=0.3)


def test_a_product_in_fp8_is_that_of_its_rounded_inputs(device, make_backend):
    if device.type == "cuda" and capability_of(device) < ADA:
        pytest.skip("this GPU has no FP8 products")
    backend = make_backend(torch.bfloat16, multiplies_fp8=True)
    weight = in_fp8_rows(torch.randn(256, 512) * torch.logspace(-1, 1, 256)[:, None])
    matrix = backend.matrix(Projection(weight))
    for count in (1, 37):
        rows = (torch.randn(count, 512) * torch.logspace(-2, 2, count)[:, None]).bfloat16()
        codes, scales = torch_backend().to_fp8(rows)
        expected = (codes.float() * scales) @ weight.dequantized().T
        errors = (matrix(rows.to(device)).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 0.01


def test_a_stream_with_a_long_context_is_right_beside_a_prompt(device, make_backend):
    lengths = [32_000, 700, 300]
    rows = [1, 1, 200]
    shape = KvShape(1, 2, 128)
    kv = torch.randn(1, 2, sum(lengths), 2, 128).half()
    queries = 3 * torch.randn(sum(rows), 8, 128).half()
    outputs = []
    for backend in (make_backend(torch.float16), torch_backend()):
        pool, tables = scattered_pool(backend, shape, torch.float16, lengths)
        pool.write_block(slice(None), slice(None), make_batch(backend, tables, lengths, lengths).slots, kv)
        batch = make_batch(backend, tables, rows, lengths)
        outputs.append(
            pool.attend(0, batch, queries.to(backend.device, backend.dtype), Attention(128**-0.5)).float().cpu()
        )
    torch.testing.assert_close(*outputs, atol=5e-3, rtol=0)


def test_the_plain_path_of_older_gpus_has_graphs_and_float16(tmp_path, gpu, monkeypatch):
    model = save_family(tmp_path, "llama", dtype=torch.bfloat16)
    monkeypatch.setattr(choice, "capability_of", lambda _: (7, 5))
    monkeypatch.setattr(choice, "triton_problem", lambda _: "this GPU has 7.5.")
    backend = choice.select_backend(gpu, None, torch.bfloat16)
    assert backend.dtype == torch.float16
    assert mean_error(load_decoder(tmp_path, backend), model, torch.float16)[0] < 0.02
    assert backend.graphs.replays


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


def test_whispers_tokens_are_timed_as_in_transformers(tmp_path, make_backend):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_whisper_alignment(tmp_path, make_backend())


@pytest.mark.parametrize("vocabulary", [500, 128_256])
def test_sampling_gives_the_tokens_that_it_gives_on_the_cpu(device, vocabulary):
    logits = 3 * torch.randn(8, vocabulary, generator=torch.Generator().manual_seed(0))
    options = [every_sampling_option(seed, temperature=seed / 4, top_k=40 * (seed % 2)) for seed in range(8)]
    rows = [SamplingRow(sampling, [1, 2, 3, 3], 2) for sampling in options]
    on_device = logits.to(device, copy=True)
    with waits_forbidden(device):
        tokens = sample(on_device, rows)
    assert tokens.tolist() == sample(logits, rows).tolist()
