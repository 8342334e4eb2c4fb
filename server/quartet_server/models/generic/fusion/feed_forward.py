"""Recognises a feed-forward, and the activation of one."""

import math
from collections.abc import Iterator
from typing import get_args

from torch import Tensor

from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.blocks import FeedForward, Gate, GateActivation, Gating
from quartet_server.kernels.cpu.matrix import PackedMatrix
from quartet_server.models.generic.fusion.parts import Block, number_named, products_of
from quartet_server.models.generic.fusion.recording import Call, agree


def recognise_gate(kernels: Kernels, module: object, inputs: Tensor, expected: Tensor) -> Gate | None:
    outputs = expected.shape[1]
    fitting = (gate for gate in _gates(module) if gate.inputs_for(outputs) == inputs.shape[1])
    return next((gate for gate in fitting if agree(gate.run(kernels, inputs, outputs), expected)), None)


def _gates(module: object) -> Iterator[Gate]:
    limit = number_named(module, "limit", "swiglu_limit") or math.inf
    slope = number_named(module, "alpha", "swiglu_alpha")
    for gating in get_args(Gating):
        for activation in get_args(GateActivation):
            yield Gate(activation, gating, limit=limit)
        if slope:  # gpt-oss's
            yield Gate("silu", gating, slope, offset=1, limit=limit)


def recognise_feed_forward(kernels: Kernels, call: Call, weight: PackedMatrix | None = None) -> Block | None:
    """`weight` is a matrix whose sigmoid is to scale the result."""
    products = products_of(call)
    if not products or len(products.first) > 2 or call.attended or call.states:
        return None
    gate = recognise_gate(kernels, call.module, products.core_input, products.core_result)
    if not gate:  # the values may have been computed before their gate
        products = products._replace(first=products.first[::-1])
        gate = recognise_gate(kernels, call.module, products.core_input, products.core_result)
    if not gate:
        return None
    block = FeedForward(kernels, products.first_matrices, gate, products.last, weight)
    return Block(lambda residual, hidden, output, *_: block(residual, hidden, output), products.is_shard)
