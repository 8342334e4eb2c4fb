"""The Triton kernels, against plain torch and against transformers."""

from dataclasses import replace
from typing import get_args
from unittest.mock import Mock

import pytest
import torch
import transformers

from quartet_server.kernels import sampling
from quartet_server.kernels.backend import Attention, KvShape, Projection
from quartet_server.kernels.fp8 import FP8, saturated
from quartet_server.kernels.int4 import Int4
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.quantized import Encoding
from quartet_server.kernels.waits import finding_waits
from tests.support.engine import Engine, largest_error, load_decoder, torch_backend
from tests.support.families import check_whisper, save_family
from tests.support.lora import save_lora, worst_error_in_one_batch
from tests.support.pools import make_batch, scattered_pool
from tests.support.shrinking import save_shrunk
from tests.unit.kernels.test_native import (
    ATTENTIONS,
    REFERENCE,
    assert_close,
    for_heads,
    quantized_weight,
)


@pytest.mark.parametrize(("dtype", "heads", "kv_heads", "size"), [(torch.float16, 6, 2, 64), (torch.float32, 1, 1, 40)])
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    ("lengths", "rows"),
    [([1, 64, 65, 150], [1, 1, 65, 41]), ([600, 3], [1, 2])],
    ids=["prompts", "a long stream beside a prompt"],
)
def test_paged_attention_equals_torchs(cuda, dtype, heads, kv_heads, size, attention, lengths, rows):
    keys, values = torch.randn(2, sum(lengths), kv_heads, size).to(dtype)
    queries = torch.randn(sum(rows), heads, size).to(dtype)
    outputs = []
    for backend in (cuda(dtype), REFERENCE):
        pool, tables = scattered_pool(backend, KvShape(2, kv_heads, size), dtype, lengths)
        pool._keys.fill_(torch.nan)  # what other requests left must never be read
        pool._values.fill_(torch.nan)
        slots = make_batch(backend, tables, lengths, lengths).slots
        pool.write_block(slice(1, 2), slice(None), slots, torch.stack([keys, values])[None])
        placed = queries.to(backend.device, backend.dtype)
        batch = make_batch(backend, tables, rows, lengths)
        outputs.append(pool.attend(1, batch, placed, for_heads(attention, heads, backend.device)).float().cpu())
    assert_close(*outputs, 3e-3 if dtype == torch.float16 else 2e-5)


def test_fp8_kv_is_rounded_and_attended_to_as_in_torch(cuda):
    lengths = [70, 40]
    keys, values = (torch.randn(2, sum(lengths), 2, 16) * torch.logspace(-3, 0.5, 16)).half()
    values[:, :, 0] *= 1e6  # more than FP8 holds
    queries = torch.randn(41, 4, 16).half()
    outputs = []
    for backend in (cuda(torch.float16), REFERENCE):
        pool, tables = scattered_pool(backend, KvShape(1, 2, 16), FP8, lengths)
        whole = make_batch(backend, tables, lengths, lengths)
        pool.write(0, whole, keys.to(backend.device), values.to(backend.device))
        stored = torch.empty(1, 2, sum(lengths), 2, 16, dtype=FP8)
        pool.read_block(slice(None), slice(None), whole.slots, stored)
        assert torch.equal(stored[0].float(), saturated(torch.stack([keys, values]), FP8).float())
        placed = queries.to(backend.device, backend.dtype)
        outputs.append(
            pool.attend(0, make_batch(backend, tables, [1, 40], lengths), placed, Attention(0.2)).float().cpu()
        )
    torch.testing.assert_close(outputs[0][..., 1:], outputs[1][..., 1:], atol=3e-3, rtol=3e-3)


def test_rows_are_rounded_to_fp8_as_in_torch(cuda):
    backend = cuda()
    rows = torch.randn(4, 100) * torch.tensor([[0], [1e-4], [1], [300]])
    rows[1, 0] = torch.nan
    codes, scales = (tensor.cpu() for tensor in backend.to_fp8(rows.to(backend.device)))
    expected_codes, expected_scales = REFERENCE.to_fp8(rows)
    torch.testing.assert_close(scales, expected_scales, atol=0, rtol=1e-6, equal_nan=True)
    assert torch.equal(codes.float()[[0, 2, 3]], expected_codes.float()[[0, 2, 3]])


def test_rows_that_lie_halfway_between_two_fp8_codes_are_rounded_as_in_torch(cuda):
    backend = cuda()
    rows = torch.randn(128, 512, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    expected, scales = REFERENCE.to_fp8(rows)
    assert not torch.equal((rows * (1 / scales)).to(FP8).float(), expected.float())
    assert torch.equal(backend.to_fp8(rows.to(backend.device))[0].cpu().float(), expected.float())


@pytest.mark.parametrize("form", ["floats", "int8", "int4", "fp8", "uint5"])
def test_a_grouped_product_equals_torchs_and_waits_for_nothing(cuda, form):
    rounding = {"int8": Int8(), "int4": Int4()}.get(form)
    weights = [torch.randn(33, 64) / 8 for _ in range(5)]
    if form in get_args(Encoding):
        weight = quantized_weight(form, 5 * 33, 64)
        weights = [weight[start : start + 33] for start in range(0, 5 * 33, 33)]
    projections = [Projection(weight, torch.randn(33), ("experts",)) for weight in weights]
    backend = cuda(rounding=rounding)
    group = backend.matrix_group(5, projections.__getitem__)
    reference = torch_backend(rounding=rounding).matrix_group(5, projections.__getitem__)
    for ends in ([0, 1, 1, 20, 22], [70, 70, 71, 71, 140]):  # some experts have no rows, and the last rows no expert
        rows = torch.randn(ends[-1] + 2, 64)
        ends = torch.tensor(ends, dtype=torch.int32)
        placed = (rows.to(backend.device), ends.to(backend.device))
        with finding_waits() as waits:
            output = group(*placed)
        assert not waits
        assert_close(output.cpu()[:-2], reference(rows, ends)[:-2], 1e-4)


@pytest.mark.parametrize("vocabulary", [7, 5000])
def test_sampling_gives_the_tokens_that_a_sort_gives(cuda, vocabulary):
    filters = [
        (0, 1, 0),
        (40, 1, 0),
        (0, 0.9, 0),
        (40, 0.5, 0),
        (0, 0.999, 0.05),
        (1, 1, 0),
        (0, 0, 0),
        (10**6, 0.3, 0),
    ]
    options = [sampling.SamplingParams(0.8, *fields, torch.rand(()).item()) for fields in filters]
    options += [
        sampling.SamplingParams(0),
        *(sampling.SamplingParams(1, 0, 0.9, 0, point) for point in (0, 1 - 2**-53)),
    ]
    logits = (3 * torch.randn(len(options) + 1, vocabulary)).bfloat16().float()  # with many ties
    logits[:, 3] = -torch.inf
    logits[-1] = torch.nan
    options.append(options[2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "CANDIDATES", vocabulary)
        expected = sampling.sample_in_torch(logits, options)
    assert sampling.sample_in_triton(logits.to(cuda().device), options).tolist() == expected.tolist()


@pytest.mark.parametrize(("outputs", "inputs", "rows"), [(1, 1, 1), (33, 65, 3), (100, 200, 70)])
def test_an_int8_product_equals_torchs(cuda, outputs, inputs, rows):
    backend = cuda(rounding=Int8())
    reference = torch_backend(rounding=Int8())
    x = torch.randn(2, rows, inputs)
    for bias in (None, torch.randn(outputs)):
        projection = Projection(torch.randn(outputs, inputs) / inputs**0.5, bias)
        assert_close(backend.matrix(projection)(x.to(backend.device)).cpu(), reference.matrix(projection)(x))


@pytest.mark.parametrize("encoding", get_args(Encoding))
@pytest.mark.parametrize("groups", ["in no order", "in order", "cut inside a group"])
def test_a_quantised_product_equals_torchs(cuda, encoding, groups):
    backend = cuda()
    weight = quantized_weight(encoding, 33, 300)
    if groups != "in no order":
        weight = replace(weight, groups=torch.arange(300, dtype=torch.int32) // 128)
    if groups == "cut inside a group":
        weight = weight[:, 40:]
    projection = Projection(weight, torch.randn(33))
    matrix = backend.matrix(projection)
    for count in (0, 3, 600):  # for the last, the weights are widened first
        rows = torch.randn(count, weight.shape[1])
        assert_close(matrix(rows.to(backend.device)).cpu(), REFERENCE.matrix(projection)(rows))
    ids = torch.tensor([[32, 0]])
    assert_close(matrix.rows(ids.to(backend.device)).cpu(), weight.dequantized()[ids])


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(name, marks=pytest.mark.long) for name in ("llama3", "qwen2", "gemma2"))]
)
def test_logits_equal_transformers_through_graphs_and_overlapped_steps(cuda, tmp_path, name):
    model = save_family(tmp_path, name)
    backend = cuda()
    assert largest_error(load_decoder(tmp_path, backend), model, lengths=(1, 62, 30)) < 2e-3
    assert backend.graphs.replays


@pytest.mark.parametrize(("rows", "local"), [(1, range(6)), (5, range(2, 4)), (30, range(3, 6))])
def test_rows_reach_their_experts_and_come_back(cuda, monkeypatch, rows, local):
    from quartet_server.kernels.cuda import routing

    monkeypatch.setattr(routing, "MOST_COUNTED_CHOICES", 50)
    monkeypatch.setattr(routing, "_BLOCK", 8)
    hidden = torch.randn(rows, 11)
    weights, choices = torch.rand(rows, 6).topk(3)
    device = cuda().device
    routed = routing.route(hidden.to(device), choices.to(device), local)
    experts = local.start + torch.searchsorted(routed.ends, torch.arange(3 * rows, device=device), right=True)
    results = routed.inputs * experts.where(experts < local.stop, torch.nan)[:, None]  # expert n multiplies by n
    factors = (weights * choices * torch.isin(choices, torch.tensor(local))).sum(1, keepdim=True)
    assert_close(routing.combine(results, routed, weights.to(device)).cpu(), hidden * factors)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_text", "gpt_oss", "phi3", "glm4"])
def test_a_generic_models_norms_and_rotations_get_kernels_if_they_compute_the_same(cuda, tmp_path, monkeypatch, name):
    from quartet_server.kernels.cuda import elementwise

    config = transformers.AutoConfig.for_model(name)
    if name == "phi3":
        config.rope_parameters["partial_rotary_factor"] = 0.5
    model = save_shrunk(tmp_path, config)
    rotated = Mock(wraps=elementwise.rotated)
    monkeypatch.setattr(elementwise, "rotated", rotated)
    decoder = load_decoder(tmp_path, cuda())
    assert largest_error(decoder, model, lengths=[3], tokens=1024) < 2e-3
    assert decoder.fused["norm"] == sum(type(module).__name__.endswith("RMSNorm") for module in model.modules())
    assert rotated.called == (name != "glm4")  # which turns neighbours, and not halves


@pytest.mark.parametrize("name", ["llama", pytest.param("lfm2", marks=pytest.mark.long)])
def test_adapters_in_one_batch_and_one_graph_equal_peft(cuda, tmp_path, name):
    base = tmp_path / "base"
    model = save_shrunk(base, transformers.AutoConfig.for_model(name))
    options = {tmp_path / "all": {}, tmp_path / "some": {"r": 17, "target_modules": ["v_proj", "lm_head"]}}
    adapted = {folder: save_lora(folder, model, **each) for folder, each in options.items()}
    backend = cuda()
    engine = Engine(load_decoder(base, backend), tokens=1 << 14)
    assert worst_error_in_one_batch(engine, base, model, adapted, lengths=[19]) < 2e-3
    assert backend.graphs.replays


@pytest.mark.long
def test_whisper_equals_transformers(cuda, tmp_path):
    check_whisper(tmp_path, cuda(), recordings=1)
