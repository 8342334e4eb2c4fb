"""Every function of `api.h`, through the Python that calls it. A call is either refused there, or safe.

An input's bytes choose the kernel and its sizes, a few of which then do not agree with the others.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import get_args
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from fuzz.kernel_blocks import BLOCK_EXERCISES
from fuzz.kernel_inputs import DTYPES, Choices, any_attention, any_pool_and_batch, any_projection
from fuzz.targets import Target
from quartet_server.kernels import cpu
from quartet_server.kernels.backend import (
    ACTIVATIONS,
    LlamaPass,
    LlamaWeights,
    Norm,
    Projection,
)
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.cpu.resizing import Interpolation, resize
from quartet_server.kernels.int4 import Int4
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.quantized import Encoding, JoinedWeight, QuantizedWeight, Weight
from quartet_server.kernels.sampling import NO_TOKEN, SamplingParams, sample_natively

if "SANITIZED_KERNELS" in os.environ:
    cpu.__path__ = [os.environ["SANITIZED_KERNELS"]]

_INTERPOLATIONS: tuple[Interpolation, ...] = ("bicubic", "lanczos")


def check(data: bytes) -> None:
    choose = Choices(data)
    torch.manual_seed(0)
    exercise = choose.of((_multiply, _attend, _run_layers, _sample, _resize, _multiply_in_groups, *BLOCK_EXERCISES))
    build = choose.of(list(library.available()))
    backend = NativeBackend(build, rounding=choose.of((None, Int8(), Int4())), narrowing=Narrowing(choose.of(range(4))))
    library.load(build).api.qt_set_threads(choose.of((1, 2, 3)))
    # The sanitizer knows where a block from malloc ends, but not where a part of a mapping does.
    with (
        mock.patch("quartet_server.kernels.cpu.arena.Arena.zeros", staticmethod(_zeros)),
        mock.patch("quartet_server.kernels.cpu.native.lazy_pages", lambda *shape: _zeros(shape, torch.uint8)),
        contextlib.suppress(ValueError, IndexError),
    ):
        exercise(choose, backend, build)


def _zeros(shape: int | tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


def _multiply(choose: Choices, backend: NativeBackend, build: str) -> None:
    outputs = choose.size(100)
    inputs = choose.size(200)
    rows = choose.size(30) * choose.of((1, 1, 1, 40))
    matrix = backend.matrix(*[any_projection(choose, outputs, inputs)] * choose.of((1, 2)))
    norm = Norm(choose.tensor(inputs), choose.number(1e-5), choose.of((None, choose.tensor(inputs))))
    onto = choose.of((None, choose.tensor(rows, outputs)))
    matrix.fused(choose.tensor(rows, inputs), choose.of((None, norm)), choose.of((None, *ACTIVATIONS)), onto)
    matrix.rows(torch.tensor([choose.index(outputs) for _ in range(choose.size(4))], dtype=torch.int64))


def _multiply_in_groups(choose: Choices, backend: NativeBackend, build: str) -> None:
    """Runs quantised matrices as a layer's experts."""
    outputs = choose.size(100)
    inputs = choose.size(300)
    groups = choose.size(4)
    blocks = choose.size(3)
    scale_dtype = choose.of((*DTYPES, torch.int8))
    some_groups = torch.tensor([choose.index(groups) for _ in range(8)], dtype=torch.int32)
    weight = QuantizedWeight(
        encoding=choose.of(get_args(Encoding)),
        codes=torch.randint(256, (outputs, inputs), dtype=torch.uint8),
        groups=some_groups.repeat_interleave(choose.of((1, 16, 32))).repeat(40)[:inputs],
        scales=choose.tensor(outputs, groups, dtype=scale_dtype),
        zeros=choose.tensor(outputs, groups, dtype=torch.uint8) if choose.of((False, True)) else 0,
        factors=choose.tensor(outputs),
        minimums=choose.of((None, choose.tensor(outputs, groups, dtype=scale_dtype))),
    )
    if choose.of((False, True)):
        weight = replace(
            weight,
            blocks=torch.tensor([choose.index(blocks) for _ in range(choose.near(groups))], dtype=torch.int32),
            block_scales=choose.tensor(outputs, blocks, dtype=torch.float16),
            block_minimums=choose.of((None, choose.tensor(outputs, blocks, dtype=torch.float16))),
        )
    rows = choose.size(30) * choose.of((1, 1, 40))
    ends = torch.tensor([choose.index(rows), choose.near(rows)], dtype=torch.int32)
    weights: list[Weight] = [weight, JoinedWeight((weight, choose.tensor(choose.size(40), inputs)))]
    stacked = choose.of(weights)
    backend.matrix_group(2, lambda _: Projection(stacked))(choose.tensor(rows, inputs), ends)
    backend.matrix(Projection(weight)).rows(torch.tensor([choose.index(outputs)]))


def _attend(choose: Choices, backend: NativeBackend, build: str) -> None:
    pool, batch = any_pool_and_batch(choose, backend)
    shape = pool.shape
    rows = int(batch.starts[-1])
    queries = choose.tensor(rows, shape.heads * choose.size(8), shape.head_size)
    pool.attend(choose.index(shape.layers), batch, queries, any_attention(choose))
    pool.write(choose.index(shape.layers), batch, *[choose.tensor(rows, shape.heads, shape.head_size)] * 2)
    first_layer = choose.index(shape.layers)
    first_head = choose.index(shape.heads)
    part = (slice(first_layer, None), slice(first_head, None), batch.slots)
    size = (shape.layers - first_layer, 2, rows, shape.heads - first_head, shape.head_size)
    pool.write_block(*part, choose.tensor(*size))
    pool.read_block(*part, choose.tensor(*size, dtype=pool.dtype))


def _run_layers(choose: Choices, backend: NativeBackend, build: str) -> None:
    pool, batch = any_pool_and_batch(choose, backend)
    head_size = pool.shape.head_size
    heads = pool.shape.heads * choose.size(3)
    width = choose.size(70)

    def read_layer(_: int) -> LlamaWeights:
        inner = choose.size(70)
        gate = any_projection(choose, inner, width)
        head_norm = choose.of((None, choose.tensor(head_size)))
        return LlamaWeights(
            attention_norm=choose.tensor(width),
            qkv=any_projection(choose, (heads + 2 * pool.shape.heads) * head_size, width),
            query_norm=head_norm,
            key_norm=head_norm if choose.near(1) == 1 else None,
            out=any_projection(choose, width, heads * head_size),
            feed_forward_norm=choose.tensor(width),
            gate=gate,
            up=gate,
            down=any_projection(choose, width, inner),
            heads=choose.near(heads),
            epsilon=choose.number(1e-5),
            attention=any_attention(choose),
        )

    layers = backend.llama_layers(choose.near(pool.shape.layers), read_layer)
    rows = int(batch.starts[-1])
    rotary = choose.tensor(rows, head_size)
    keep = torch.arange(choose.of(range(rows + 1)))
    all_reduce = choose.of((None, torch.clone))
    layers(choose.tensor(rows, width), LlamaPass((rotary, rotary), pool, batch, keep, all_reduce=all_reduce))


def _sample(choose: Choices, backend: NativeBackend, build: str) -> None:
    options = [
        SamplingParams(
            temperature=choose.number(choose.of((0.0, 0.7))),
            top_k=choose.index(50),
            top_p=choose.number(choose.of((1.0, 0.5))),
            min_p=choose.number(0.01),
            point=choose.number(choose.of(range(256)) / 256),
        )
        for _ in range(choose.size(3))
    ]
    logits = choose.tensor(len(options), choose.size(250) * choose.of((1, 9)))
    tokens = sample_natively(library.load(build), logits, options)
    for row, token in zip(logits, tokens.tolist(), strict=True):
        numbers = row[~row.isnan()]
        has_answer = len(numbers) and numbers.max().isfinite()
        assert token in (range(len(row)) if has_answer else [NO_TOKEN])


def _resize(choose: Choices, backend: NativeBackend, build: str) -> None:
    image = np.full((choose.size(3), choose.size(200), choose.size(200)), 255, np.uint8)
    height = choose.size(200)
    width = choose.size(200)
    resized = resize(library.load(build), image, height, width, choose.of(_INTERPOLATIONS))
    assert resized.shape == (len(image), height, width)
    assert (resized == 255).all()


def seeds() -> Iterator[bytes]:
    yield from (Random(seed).randbytes(256) for seed in range(40))


TARGET = Target(check, seeds)
