"""The Triton kernels, against plain torch and against transformers."""

from typing import get_args

import pytest
import torch

from quartet_server.kernels.backend import KvShape, Projection
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.quantized import Encoding
from tests.support.engine import largest_error, load_decoder, torch_backend
from tests.support.families import check_whisper, save_family
from tests.unit.kernels.test_native import (
    ATTENTIONS,
    REFERENCE,
    assert_close,
    for_heads,
    make_batch,
    quantized_weight,
    scattered_pool,
)


@pytest.mark.parametrize(("dtype", "heads", "kv_heads", "size"), [(torch.float16, 6, 2, 64), (torch.float32, 1, 1, 40)])
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    ("lengths", "rows"),
    [([1, 64, 65, 150], [1, 1, 65, 41]), ([600, 3], [1, 2])],
    ids=["prompts", "split among programs"],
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


@pytest.mark.parametrize(("outputs", "inputs", "rows"), [(1, 1, 1), (33, 65, 3), (100, 200, 70)])
def test_an_int8_product_equals_torchs(cuda, outputs, inputs, rows):
    backend = cuda(rounding=Int8())
    reference = torch_backend(rounding=Int8())
    x = torch.randn(2, rows, inputs)
    for bias in (None, torch.randn(outputs)):
        projection = Projection(torch.randn(outputs, inputs) / inputs**0.5, bias)
        assert_close(backend.matrix(projection)(x.to(backend.device)).cpu(), reference.matrix(projection)(x))


@pytest.mark.parametrize("encoding", get_args(Encoding))
def test_a_quantised_product_equals_torchs(cuda, encoding):
    backend = cuda()
    projection = Projection(quantized_weight(encoding, 33, 71), torch.randn(33))
    rows = torch.randn(3, 71)
    assert_close(backend.matrix(projection)(rows.to(backend.device)).cpu(), REFERENCE.matrix(projection)(rows))


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(name, marks=pytest.mark.long) for name in ("llama3", "qwen2", "gemma2"))]
)
def test_logits_equal_transformers_through_graphs_and_overlapped_steps(cuda, tmp_path, name):
    model = save_family(tmp_path, name)
    backend = cuda()
    assert largest_error(load_decoder(tmp_path, backend), model, lengths=(1, 62, 30)) < 2e-3
    assert bool(backend.graphs.nbytes) == (name != "gemma2")


@pytest.mark.long
def test_whisper_equals_transformers(cuda, tmp_path):
    check_whisper(tmp_path, cuda(), recordings=1)
