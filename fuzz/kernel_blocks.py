"""The part of the `kernels` target that builds and runs the native blocks."""

import math
from typing import get_args

import torch

from fuzz.kernel_inputs import Choices, any_attention, any_pool_and_batch, any_projection
from quartet_server.kernels.backend import Norm
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu.blocks import FeedForward, Gate, GateActivation, Gating, Residual, RmsNorm
from quartet_server.kernels.cpu.experts import Experts, RoutedExperts, Router
from quartet_server.kernels.cpu.matrix import PackedMatrix
from quartet_server.kernels.cpu.mixers import Mixer, MixerCore, Recurrence, States
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.cpu.self_attention import Heads, RotaryPairs, SelfAttention


def _norm(choose: Choices, size: int) -> Norm:
    return Norm(choose.tensor(size), choose.number(1e-5))


def _residual(choose: Choices, backend: NativeBackend, width: int) -> Residual:
    before, after = (choose.of((None, _norm(choose, width))) for _ in range(2))
    return Residual(backend.kernels, width, before, after, choose.of((1.0, 0.5)))


def _gate(choose: Choices) -> Gate:
    return Gate(choose.of(get_args(GateActivation)), choose.of(get_args(Gating)), limit=choose.number(7.0))


def _matrix(choose: Choices, backend: NativeBackend, outputs: int, inputs: int) -> PackedMatrix:
    return backend.matrix(any_projection(choose, outputs, inputs))


def _feed_forward(choose: Choices, backend: NativeBackend, build: str) -> None:
    width = choose.size(70)
    inner = choose.size(90)
    gate = _gate(choose)
    up = [_matrix(choose, backend, inner, width) for _ in range(gate.inputs_for(1))]
    weight = choose.of((None, _matrix(choose, backend, 1, width)))
    block = FeedForward(backend.kernels, up, gate, _matrix(choose, backend, width, inner), weight)
    hidden = choose.tensor(choose.size(20), width)
    block(_residual(choose, backend, width), hidden, choose.of((hidden, choose.tensor(*hidden.shape))))
    RmsNorm(backend.kernels, _norm(choose, width))(hidden)
    gate.run(backend.kernels, choose.tensor(3, gate.inputs_for(inner)), inner)


def _experts(choose: Choices, backend: NativeBackend, build: str) -> None:
    width = choose.size(50)
    inner = choose.size(40)
    groups = choose.size(3)
    count = groups * choose.size(4)
    gate = _gate(choose)
    local = choose.size(count or 1)
    up = any_projection(choose, gate.inputs_for(inner), width)
    down = any_projection(choose, width, inner)
    matrices = (backend.matrix_group(local, lambda _: up), backend.matrix_group(choose.near(local), lambda _: down))
    experts = Experts(backend.kernels, matrices[0], gate, matrices[1], choose.index(count))
    hidden = choose.tensor(choose.size(20) * choose.of((1, 1, 30)), width)
    choices = torch.tensor([choose.index(count) for _ in range(3)]).repeat(len(hidden), 1)
    experts(hidden, choices, choose.tensor(len(hidden), 3))
    router = Router(
        choose.tensor(count, width),
        choose.size(3),
        sigmoid=choose.of((False, True)),
        bias=choose.of((None, choose.tensor(count))),
        choice_bias=choose.of((None, choose.tensor(count))),
        groups=groups,
        kept_groups=choose.size(groups or 1),
    )
    chosen, _ = router.run(backend.kernels, hidden)
    assert ((chosen >= 0) & (chosen < len(router.weight))).all()
    RoutedExperts(backend.kernels, router, experts)(_residual(choose, backend, width), hidden, hidden)


def _self_attention(choose: Choices, backend: NativeBackend, build: str) -> None:
    pool, batch = any_pool_and_batch(choose, backend)
    size = choose.near(pool.shape.head_size)
    kv_heads = choose.near(pool.shape.heads)
    query_heads = kv_heads * choose.size(3)
    norms = [choose.of((None, _norm(choose, size), _norm(choose, count * size))) for count in (query_heads, kv_heads)]
    pairs = choose.of(get_args(RotaryPairs))
    heads = Heads(
        query_heads, kv_heads, size, pairs, choose.size(size or 1), norms[0], norms[1], choose.of((False, True))
    )
    width = choose.size(50)
    rows = int(batch.starts[-1])
    table = choose.tensor(rows, heads.rotated // (2 if pairs == "halves_on_half_tables" else 1))
    heads.place(backend.kernels, choose.tensor(rows, heads.width), (table, table))
    qkv = _matrix(choose, backend, heads.width, width)
    out = _matrix(choose, backend, width, query_heads * size)
    block = SelfAttention(backend.kernels, [qkv], heads, any_attention(choose), out)
    hidden = choose.tensor(rows, width)
    place = (pool, choose.index(pool.shape.layers), batch)
    block(_residual(choose, backend, width), hidden, hidden, place, (table, table))


def _mixer(choose: Choices, backend: NativeBackend, build: str) -> None:
    recurrence = choose.of(get_args(Recurrence))
    key_heads = choose.size(2)
    heads = key_heads * choose.size(3)
    key_size = choose.size(70)
    value_size = choose.size(70)
    channels = 2 * key_heads * key_size + heads * value_size
    taps = choose.tensor(choose.size(4), channels)
    is_state_space = recurrence == "state_space"
    core = MixerCore(
        recurrence,
        taps,
        choose.of((None, choose.tensor(channels))),
        convolution_start=choose.index(9),
        recurrent_start=taps.numel() + choose.index(9),
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        rates=choose.tensor(heads),
        step_bias=choose.tensor(heads),
        skip=choose.tensor(heads) if is_state_space else None,
        norm=_norm(choose, heads * value_size if is_state_space else value_size),
        norm_size=choose.near(value_size),
    )
    spans = [Span((), choose.size(9), choose.size(12)) for _ in range(choose.size(3))]
    page_size = choose.of((7, 100, 5000))
    pages = choose.near(math.ceil(core.state_end / page_size))
    tables = [[choose.index(3), *[2] * (pages - 1)] for _ in range(choose.near(len(spans)))]
    states = States(backend.kernels, torch.zeros(3, page_size), tables, Batch(spans, 1))
    core.run(backend.kernels, choose.tensor(states.rows, core.inputs), states)
    width = choose.size(20)
    first = _matrix(choose, backend, core.inputs, width)
    block = Mixer(backend.kernels, [first], core, _matrix(choose, backend, width, core.outputs))
    hidden = choose.tensor(states.rows, width)
    block(_residual(choose, backend, width), hidden, hidden, states)


BLOCK_EXERCISES = (_feed_forward, _experts, _self_attention, _mixer)
