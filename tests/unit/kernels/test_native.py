"""Each native kernel, in each build that this processor runs, against plain torch."""

import dataclasses
from dataclasses import replace
from typing import get_args

import pytest
import torch

from quartet_server.kernels.backend import Attention, KvShape, LlamaPass, LlamaWeights, Norm, Projection
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.fp8 import FP8, saturated
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.quantized import Encoding, QuantizedWeight, code_bits, code_values, concatenated, dense
from quartet_server.kernels.reference import StackedMatrices
from tests.support.engine import torch_backend
from tests.support.pools import make_batch, scattered_pool

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
KV_DTYPES = [*DTYPES, FP8]
REFERENCE = torch_backend(page_size=7)
ATTENTIONS = [
    pytest.param(Attention(0.2), id="causal"),
    pytest.param(Attention(0.2, causal=False), id="unmasked"),
    pytest.param(Attention(0.2, window=37), id="window"),
    pytest.param(Attention(0.5, softcap=3.0), id="softcap"),
    pytest.param(Attention(0.2, causal=False, window=37), id="two ways, with a window"),
    pytest.param(Attention(0.2, chunk=37), id="chunks"),
    pytest.param(Attention(0.2, window=37, sinks=torch.linspace(3, -1, 64)), id="sinks"),
]


def for_heads(attention, heads, device="cpu"):
    """Returns one of `ATTENTIONS` with a sink for each of this many heads, if it has sinks."""
    return attention if attention.sinks is None else replace(attention, sinks=attention.sinks[:heads].to(device))


@pytest.fixture(params=library.available())
def native(request):
    torch.manual_seed(0)
    return NativeBackend(request.param)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_the_kernels_were_built():
    assert "baseline" in library.available()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (5, 3), (32, 32), (33, 65), (200, 1100)])
def test_a_product_equals_torchs(native, dtype, outputs, inputs):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    for projection in (Projection(weight), Projection(weight, torch.randn(outputs).to(dtype))):
        ours = native.matrix(projection)
        theirs = REFERENCE.matrix(projection)
        for rows in (0, *range(1, 15), 25, 800):
            x = torch.randn(rows, inputs)
            assert_close(ours(x), theirs(x))
        ids = torch.randperm(outputs)
        assert torch.equal(ours.rows(ids), weight[ids].float())


@pytest.mark.parametrize("build", library.available())
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 65), (200, 1100)])
def test_an_int8_product_equals_torchs_and_no_row_depends_on_another(build, outputs, inputs):
    torch.manual_seed(0)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).half()
    weight[outputs // 2 :: 7] = 0
    projection = Projection(weight, torch.randn(outputs))
    x = torch.randn(400, inputs)
    ours = NativeBackend(build, rounding=Int8()).matrix(projection)
    theirs = torch_backend(rounding=Int8()).matrix(projection)
    together = ours(x)
    assert_close(together, theirs(x), 3e-4)
    ids = torch.randperm(outputs)
    assert torch.equal(ours.rows(ids), theirs.rows(ids))
    assert (ours.rows(ids) - weight[ids]).abs().max() <= weight.abs().max() / 200
    x[0] *= 1e6  # would ruin the other rows if they shared its scale
    assert all(torch.equal(ours(x[:rows])[1:], together[1:rows]) for rows in range(2, 16))


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("bias", [False, True])
def test_a_norm_an_activation_and_a_sum_inside_a_product_equal_torchs(native, activation, bias):
    projection = Projection(torch.randn(45, 70) / 3, torch.randn(45))
    norm = Norm(torch.randn(70), 1e-5, torch.randn(70) if bias else None)
    x = 3 + torch.randn(2, 19, 70)
    onto = torch.randn(2, 19, 45)
    ours = native.matrix(projection).fused(x, norm, activation, onto.clone())
    theirs = REFERENCE.matrix(projection).fused(x, norm, activation, onto.clone())
    assert_close(ours, theirs)


def test_every_float16_is_widened_exactly(native):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    values = values[values.isfinite()][:, None]
    assert torch.equal(native.matrix(Projection(values))(torch.ones(1, 1))[0], values[:, 0].float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_are_kept_as_narrow_as_is_exact(native, dtype):
    assert native.matrix(Projection(torch.randn(64, 64).to(dtype).float())).panels.dtype == dtype


def test_weights_are_rounded_to_a_dtype_that_was_asked_for():
    weight = torch.randn(40, 40)
    x = torch.randn(3, 40)
    matrix = NativeBackend("baseline", torch.bfloat16).matrix(Projection(weight))
    assert_close(matrix(x), x @ weight.bfloat16().float().T)


def test_an_input_of_the_wrong_shape_never_reaches_the_kernel(native):
    matrix = native.matrix(Projection(torch.randn(8, 8)))
    for wrong in (torch.randn(2, 9), torch.randn(2, 8).half()):
        with pytest.raises(ValueError, match="Expected a dense"):
            matrix(wrong)


WRONG_ATTENTION = {
    "no layer 1": {"layer": 1},
    "3 query heads cannot share 2": {"heads": 3},
    "not this pool's": {"span": Span([-1], 2, 2)},
    "is empty": {"span": Span([0], 2, 0), "causal": False},
    "more rows than tokens": {"span": Span([0], 2, 1)},
    "is negative": {"window": -1},
}


@pytest.mark.parametrize("problem", WRONG_ATTENTION)
def test_attention_that_would_leave_the_pool_never_reaches_the_kernel(native, problem):
    call = {"layer": 0, "heads": 2, "span": Span([0], 2, 2), "causal": True, "window": None}
    call |= WRONG_ATTENTION[problem]
    pool = native.pool(KvShape(1, 2, 8), 1, torch.float32)
    batch = Batch([call["span"]], native.page_size)
    with pytest.raises(ValueError, match=problem):
        pool.attend(
            call["layer"], batch, torch.randn(2, call["heads"], 8), Attention(1.0, call["causal"], call["window"])
        )


WRONG_WEIGHTS = {
    "query_norm": torch.ones(4),  # with no key norm
    "attention_norm": torch.ones(7),
    "qkv": Projection(torch.ones(15, 8)),
    "down": Projection(torch.ones(9, 8)),
    "heads": 3,
}


@pytest.mark.parametrize("field", WRONG_WEIGHTS)
def test_a_layer_whose_weights_do_not_fit_together_never_reaches_the_kernel(native, field):
    norm = torch.ones(8)
    square = Projection(torch.ones(8, 8))
    qkv = Projection(torch.ones(16, 8))
    right = LlamaWeights(norm, qkv, None, None, square, norm, square, square, square, 2, 1e-5, Attention(1.0))
    native.llama_layers(1, lambda _: right)
    with pytest.raises(ValueError, match="do not fit together"):
        native.llama_layers(1, lambda _: dataclasses.replace(right, **{field: WRONG_WEIGHTS[field]}))


def test_no_task_is_lost_with_more_threads_than_cores():
    build = next(iter(library.available()))
    set_threads = library.load(build).api.qt_set_threads
    matrix = NativeBackend(build).matrix(Projection(torch.randn(700, 64)))
    x = torch.randn(30, 64)
    expected = matrix(x)
    try:
        for threads in (9, 1, 3):
            set_threads(threads)
            for turn in range(600):
                rows = 1 + turn % 30
                assert torch.equal(matrix(x[:rows]), expected[:rows])
    finally:
        set_threads(torch.get_num_threads())


@pytest.mark.parametrize("dtype", KV_DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (2, 2, 80), (14, 1, 6)])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_paged_attention_equals_torchs(native, dtype, heads, kv_heads, size, attention):
    lengths = [1, 32, 33, 150, 150, 70]
    rows = [1, 1, 33, 1, 41, 2]
    keys, values = torch.randn(2, sum(lengths), kv_heads, size)
    queries = torch.randn(sum(rows), heads, size)
    outputs = []
    for backend in (native, REFERENCE):
        pool, tables = scattered_pool(backend, KvShape(2, kv_heads, size), dtype, lengths)
        pool.write(1, make_batch(backend, tables, lengths, lengths), keys, values)
        outputs.append(pool.attend(1, make_batch(backend, tables, rows, lengths), queries, for_heads(attention, heads)))
    assert_close(*outputs)


@pytest.mark.parametrize("attention", [Attention(0.1), Attention(0.1, window=500)], ids=["causal", "window"])
@pytest.mark.parametrize("kv_heads", [1, 2])  # with one, the threads share each stage of a long row that is alone
def test_attention_in_tall_tasks_over_several_runs_is_right_and_is_that_of_one_row_alone(native, attention, kv_heads):
    length = 1101
    keys, values = torch.randn(2, length, kv_heads, 128)
    queries = torch.randn(length, 4, 128)
    outputs = []
    for backend in (REFERENCE, native):
        pool, tables = scattered_pool(backend, KvShape(1, kv_heads, 128), torch.float32, [length])
        whole = make_batch(backend, tables, [length], [length])
        pool.write(0, whole, keys, values)
        outputs.append(pool.attend(0, whole, queries, attention))
    assert_close(*outputs)
    for end in (1, 256, 257, 700, 1024, length):
        alone = pool.attend(0, make_batch(native, tables, [1], [end]), queries[end - 1 : end], attention)
        assert torch.equal(alone[0], outputs[1][end - 1])


def test_what_another_request_left_in_a_page_is_never_read(native):
    pool = native.pool(KvShape(1, 1, 8), 1, torch.float32)
    leftovers = torch.full((native.page_size, 1, 8), torch.nan)
    pool.write(0, make_batch(native, [[0]], [native.page_size], [native.page_size]), leftovers, leftovers)
    keys, values, queries = torch.randn(3, 3, 1, 8)
    batch = make_batch(native, [[0]], [3], [3])
    pool.write(0, batch, keys, values)
    expected = torch.nn.functional.scaled_dot_product_attention(queries[:, 0], keys[:, 0], values[:, 0], is_causal=True)
    assert_close(pool.attend(0, batch, queries, Attention(8**-0.5))[:, 0], expected)


@pytest.mark.parametrize("dtype", KV_DTYPES)
def test_kv_moves_between_backends_unchanged(native, dtype):
    shape = KvShape(3, 3, 72)
    kv = torch.randn(3, 2, 110, 3, 72) * torch.logspace(-9, 3, 72)  # from the subnormals to beyond what FP8 holds
    pool, tables = scattered_pool(native, shape, dtype, [110])
    for layer in range(3):
        pool.write(layer, make_batch(native, tables, [110], [110]), *kv[layer])
    part = (slice(1, 3), slice(1, 3))
    expected = saturated(kv[1:, :, 25:, 1:], dtype)
    moving = torch.empty_like(expected, memory_format=torch.contiguous_format)
    pool.read_block(*part, make_batch(native, tables, [85], [110]).slots, moving)
    assert torch.equal(moving.float(), expected.float())
    for backend in (REFERENCE, native):
        pool, tables = scattered_pool(backend, shape, dtype, [110])
        slots = make_batch(backend, tables, [85], [110]).slots
        pool.write_block(*part, slots, moving)
        moving = torch.empty_like(moving)
        pool.read_block(*part, slots, moving)
        assert torch.equal(moving.float(), expected.float())


def test_an_encoders_attention_equals_torchs(native):
    for tokens in (45, 100, 7):
        queries, keys, values = torch.randn(3, 2, tokens, 3, 24)
        assert_close(
            native.self_attention(queries, keys, values, 0.3), REFERENCE.self_attention(queries, keys, values, 0.3)
        )


def llama_weights(extras):
    """A layer of width 50, with 6 query heads and 2 KV heads of size 20. `extras` adds biases and head norms."""

    def projection(outputs, inputs):
        weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
        return Projection(weight, torch.randn(outputs) if extras else None)

    def norm(size):
        return 1 + torch.randn(size) / 4

    return LlamaWeights(
        attention_norm=norm(50),
        qkv=projection(10 * 20, 50),
        query_norm=norm(20) if extras else None,
        key_norm=norm(20) if extras else None,
        out=projection(50, 6 * 20),
        feed_forward_norm=norm(50),
        gate=projection(77, 50),
        up=projection(77, 50),
        down=projection(50, 77),
        heads=6,
        epsilon=1e-5,
        attention=Attention(0.22),
    )


def run_layers(backend, weights, hidden, angles, lengths):
    pool, tables = scattered_pool(backend, KvShape(len(weights), 2, 20), torch.float32, lengths)
    layers = backend.llama_layers(len(weights), weights.__getitem__)
    rotary = (angles.cos(), angles.sin())
    batch = make_batch(backend, tables, lengths, lengths)
    return layers(hidden.clone(), LlamaPass(rotary, pool, batch, keep=torch.arange(len(hidden))))


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "biases and head norms"])
def test_the_fused_layers_equal_torchs(native, extras):
    weights = [llama_weights(extras) for _ in range(2)]
    hidden = torch.randn(90, 50)
    angles = torch.randn(90, 20)
    lengths = [1, 40, 49]
    ours = run_layers(native, weights, hidden, angles, lengths)
    theirs = run_layers(REFERENCE, weights, hidden, angles, lengths)
    assert_close(ours, theirs, 1e-4)


def test_a_row_does_not_depend_on_its_batch_even_in_the_last_bit(native):
    weights = [llama_weights(extras=True) for _ in range(2)]
    hidden = torch.randn(90, 50)
    angles = torch.randn(90, 20)
    together = run_layers(native, weights, hidden, angles, [17, 73])
    for rows in (1, 2, 13, 40, 73):
        part = slice(17, 17 + rows)
        assert torch.equal(run_layers(native, weights, hidden[part], angles[part], [rows]), together[part])


def quantized_weight(encoding, outputs, inputs):
    """Returns a random weight whose groups are in no order, with every code that is a number."""
    codes = torch.randint(1 << code_bits(encoding), (outputs, inputs), dtype=torch.uint8)
    codes[code_values(encoding)[codes.int()].isnan()] = 0
    scale_dtype = {"uint4": torch.float16, "fp4": torch.bfloat16}.get(encoding, torch.float32)
    zeros = {"uint4": torch.randint(16, (outputs, 3), dtype=torch.uint8), "uint6": 32, "uint8": 128}.get(encoding, 0)
    factors = torch.rand(outputs) / code_values(encoding).nan_to_num().max() / inputs**0.5
    groups = torch.randint(3, (inputs,), dtype=torch.int32)
    weight = QuantizedWeight(encoding, codes, groups, torch.rand(outputs, 3).to(scale_dtype), zeros, factors)
    if encoding == "uint3":
        return replace(weight, minimums=torch.rand(outputs, 3) / inputs**0.5)
    if encoding not in ("uint2", "uint5", "uint6"):
        return weight
    scales, minimums = torch.randint(-128, 128, (2, outputs, 3), dtype=torch.int8)
    block_scales, block_minimums = (torch.rand(2, outputs, 2) / 128).half()
    weight = replace(weight, scales=scales, blocks=torch.tensor([1, 0, 1]).int(), block_scales=block_scales)
    return weight if encoding == "uint6" else replace(weight, minimums=minimums, block_minimums=block_minimums / 16)


@pytest.mark.parametrize("encoding", get_args(Encoding))
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 301)])
def test_a_quantised_product_equals_torchs_and_no_row_depends_on_its_batch(native, encoding, outputs, inputs):
    weight = quantized_weight(encoding, outputs, inputs)
    projection = Projection(weight, torch.randn(outputs))
    rows = torch.randn(170, inputs)
    for matrix in (REFERENCE.matrix(projection), native.matrix(projection)):
        assert_close(matrix(rows), rows @ weight.dequantized().T + projection.bias)
        assert_close(matrix.rows(torch.tensor([outputs - 1])), weight.dequantized()[-1:])
    assert torch.equal(matrix(rows[100:101]), matrix(rows)[100:101])


def test_weights_that_are_quantised_unlike_each_other_are_joined_and_cut_as_they_are(native):
    parts = [quantized_weight("uint5", 21, 70), torch.randn(5, 70), quantized_weight("uint6", 40, 70)]
    weight = concatenated(parts)[3:60, 10:]
    assert [type(part) for part in weight.parts] == [type(part) for part in parts]
    projection = Projection(weight, torch.randn(57))
    rows = torch.randn(20, 60)
    expected = rows @ torch.cat([dense(part) for part in parts])[3:60, 10:].T + projection.bias
    for backend in (REFERENCE, native):
        assert_close(backend.matrix(projection)(rows), expected)
        assert_close(backend.matrix_group(2, lambda _: projection)(rows, torch.tensor([7, 20]).int()), expected)


def test_each_matrix_of_a_group_takes_its_own_rows(native):
    projections = [Projection(torch.randn(24, 40), torch.randn(24)) for _ in range(4)]
    rows = torch.randn(30, 40)
    ends = torch.tensor([3, 3, 20, 28], dtype=torch.int32)
    owners = [projections[index] for index in torch.searchsorted(ends, torch.arange(28), right=True)]
    expected = torch.stack([owner.weight @ row + owner.bias for owner, row in zip(owners, rows, strict=False)])
    groups = [backend.matrix_group(4, projections.__getitem__) for backend in (native, REFERENCE)]
    for group in (*groups, StackedMatrices(REFERENCE, 4, projections.__getitem__)):
        assert_close(group(rows, ends)[:28], expected)
    with pytest.raises(ValueError, match="must rise"):
        groups[0](rows, ends + 3)
