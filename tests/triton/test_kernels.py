import pytest
import torch

from quartet_server.kernels.backend import Attention, KvShape, Projection
from quartet_server.kernels.int8 import Int8
from tests.support.engine import largest_error, load_decoder, torch_backend
from tests.support.families import check_whisper, save_family
from tests.unit.kernels.test_native import REFERENCE, batch, close, scattered


@pytest.mark.parametrize(("dtype", "heads", "kv_heads", "size"), [(torch.float16, 6, 2, 64), (torch.float32, 1, 1, 40)])
@pytest.mark.parametrize(
    "attention",
    [Attention(0.2), Attention(0.2, causal=False), Attention(0.2, window=37), Attention(0.5, softcap=3.0)],
    ids=["causal", "unmasked", "window", "softcap"],
)
@pytest.mark.parametrize(
    ("lengths", "rows"), [([1, 64, 65, 150], [1, 1, 65, 41]), ([600, 3], [1, 2])], ids=["prompts", "shared out"]
)
def test_paged_attention_equals_torchs(cuda, dtype, heads, kv_heads, size, attention, lengths, rows):
    keys, values = torch.randn(2, sum(lengths), kv_heads, size).to(dtype)
    queries, outputs = torch.randn(sum(rows), heads, size).to(dtype), []
    for backend in (cuda(dtype), REFERENCE):
        pool, tables = scattered(backend, KvShape(2, kv_heads, size), dtype, lengths)
        pool._paged.fill_(torch.nan)  # what others left must never be read
        pool.restore(batch(backend, tables, lengths, lengths), keys[None], values[None])
        placed = queries.to(backend.device, backend.dtype)
        outputs.append(pool.attend(1, batch(backend, tables, rows, lengths), placed, attention).float().cpu())
    close(*outputs, 3e-3 if dtype == torch.float16 else 2e-5)


@pytest.mark.parametrize(("outputs", "inputs", "rows"), [(1, 1, 1), (33, 65, 3), (100, 200, 70)])
def test_an_int8_product_equals_torchs(cuda, outputs, inputs, rows):
    backend, reference, x = cuda(int8=Int8()), torch_backend(int8=Int8()), torch.randn(2, rows, inputs)
    for bias in (None, torch.randn(outputs)):
        projection = Projection(torch.randn(outputs, inputs) / inputs**0.5, bias)
        close(backend.matrix(projection)(x.to(backend.device)).cpu(), reference.matrix(projection)(x))


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(it, marks=pytest.mark.long) for it in ("llama3", "qwen2", "gemma2"))]
)
def test_logits_equal_transformers_through_graphs_and_steps_ahead(cuda, tmp_path, name):
    model, backend = save_family(tmp_path, name), cuda()
    assert largest_error(load_decoder(tmp_path, backend), model, lengths=(1, 62, 30)) < 2e-3
    assert bool(backend.graphs.nbytes) == (name != "gemma2")


@pytest.mark.long
def test_whisper_equals_transformers(cuda, tmp_path):
    check_whisper(tmp_path, cuda(), recordings=1)
