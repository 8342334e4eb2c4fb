"""Recognises a layer's experts, and the block in which a router chooses among them."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor

from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.experts import Experts, RoutedExperts, Router
from quartet_server.kernels.cpu.matrix import PackedMatrix
from quartet_server.models.generic.experts import GroupedExperts
from quartet_server.models.generic.fusion.feed_forward import recognise_feed_forward, recognise_gate
from quartet_server.models.generic.fusion.parts import Block, number_named
from quartet_server.models.generic.fusion.recording import Call, agree, same, scripted_rows

ROUTER_TRIAL_ROWS = 64
"""A router is tried on more rows than the recording has, since two rules for groups often choose alike."""


def recognise_experts(kernels: Kernels, call: Call) -> Experts | None:
    """`call` is of a module that hands its rows, choices and weights to its `GroupedExperts`."""
    if [type(child.module) for child in call.children] != [GroupedExperts]:
        return None
    (grouped_call,) = call.children
    grouped = grouped_call.module
    if grouped_call.arguments.get("finish") or grouped_call.arguments.get("weighs_inputs"):
        return None
    inputs = scripted_rows(grouped.up.outputs)
    gate = recognise_gate(kernels, call.module, inputs, grouped_call.arguments[3](inputs.clone()))
    return Experts(kernels, grouped.up, gate, grouped.down, grouped.local.start) if gate else None


def recognise_sparse_block(
    kernels: Kernels, call: Call, experts: Mapping[Call, Experts], ranks: int
) -> list[Block] | None:
    """Such a block has a router and its experts. It may add a shared expert, which a matrix's sigmoid may weigh."""
    children = [child for child in call.children if not isinstance(child.module, torch.nn.Identity)]
    routed = [child for child in children if child in experts]
    if len(routed) != 1 or not all(same(child.input, call.input) for child in children):
        return None
    (experts_call,) = routed
    _, choices, weights, *_ = experts_call.children[0].arguments.values()
    routers = [child for child in children if _gave(child, choices) and _gave(child, weights)]
    router = _recognise_router(kernels, routers[0], choices.shape[1]) if len(routers) == 1 else None
    if not router:
        return None
    native = RoutedExperts(kernels, router, experts[experts_call])
    blocks = {experts_call: Block(lambda residual, hidden, output, *_: native(residual, hidden, output), ranks > 1)}
    expected = experts_call.result

    others = [child for child in children if child not in (experts_call, *routers)]
    if others:
        shared, *weighing = others
        if len(weighing) > 1 or not all(_has_one_output(each.module) for each in weighing):
            return None
        shared_block = recognise_feed_forward(kernels, shared, *(each.module for each in weighing))
        if not shared_block:
            return None
        blocks[shared] = shared_block
        expected = expected + shared.result * (weighing[0].result.sigmoid() if weighing else 1)
    # The blocks keep the model's order, so that all ranks sum in one order even if some do not replace this module.
    return [blocks[child] for child in children if child in blocks] if agree(expected, call.result) else None


def _has_one_output(module: object) -> bool:
    return isinstance(module, PackedMatrix) and module.outputs == 1


def _gave(call: Call, tensor: Tensor) -> bool:
    outputs = call.output if isinstance(call.output, tuple) else ()
    return any(
        isinstance(output, Tensor) and output.dtype == tensor.dtype and torch.equal(output, tensor)
        for output in outputs
    )


def _recognise_router(kernels: Kernels, call: Call, count: int) -> Router | None:
    module = call.module
    weight = getattr(module, "weight", None)
    given = call.arguments.get(0)
    if call.children or not isinstance(given, Tensor) or not all(isinstance(key, int) for key in call.arguments):
        return None
    if not isinstance(weight, Tensor) or weight.shape[1:] != given.shape[-1:] or weight.dtype != torch.float32:
        return None
    _, *more = call.arguments.values()
    # The rows are scaled to give logits of a usual size, at which no score is saturated.
    rows = torch.randn(ROUTER_TRIAL_ROWS, weight.shape[1], generator=torch.Generator().manual_seed(0))
    rows *= 2 / weight.norm(dim=1).mean()
    outputs = module.forward(rows.view(*given.shape[:-2], *rows.shape), *more)
    *_, weights = (output for output in outputs if output.shape[-1] == count and output.is_floating_point())
    choices = next(output for output in outputs if not output.is_floating_point())

    def by_expert(choices: Tensor, weights: Tensor) -> Tensor:
        return torch.zeros(len(rows), len(weight)).scatter_(1, choices.view(-1, count), weights.view(-1, count))

    expected = by_expert(choices.long(), weights)
    routers = _routers(module, count, more[0] if more else getattr(module, "e_score_correction_bias", None))
    return next((router for router in routers if agree(by_expert(*router.run(kernels, rows)), expected)), None)


def _routers(module: Any, count: int, choice_bias: Any) -> Iterator[Router]:
    groups = int(number_named(module, "num_group", "n_group") or 1)
    kept_groups = int(number_named(module, "topk_group") or groups)
    if kept_groups >= groups:
        groups = kept_groups = 1
    scale = number_named(module, "routed_scaling_factor") or 1
    bias = getattr(module, "bias", None)
    for sigmoid, normalised in product((False, True), (True, False)):
        yield Router(module.weight, count, sigmoid, normalised, scale, bias, choice_bias, groups, kept_groups)
