"""Recognises an RMS norm."""

import torch
from torch import Tensor

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.blocks import RmsNorm
from quartet_server.models.generic.fusion.parts import number_named
from quartet_server.models.generic.fusion.recording import Call, agree, scripted_rows


def epsilon_of(module: object) -> float | None:
    return number_named(module, "variance_epsilon", "eps", "epsilon")


def recognise_norm(kernels: Kernels, call: Call) -> Norm | None:
    """The norm's weight may be the module's, that plus one, as in Gemma, or all ones."""
    module = call.module
    epsilon = epsilon_of(module)
    given = call.arguments.get(0)
    if epsilon is None or call.children or len(call.arguments) != 1 or not isinstance(given, Tensor):
        return None
    size = given.shape[-1]
    weights = list(module.parameters())
    if not call.input.numel() or not call.result.numel() or [weight.shape for weight in weights] not in ([], [(size,)]):
        return None
    rows = scripted_rows(size)
    expected = module.forward(rows.view(*[1] * (given.ndim - 2), *rows.shape).clone()).reshape(len(rows), -1)
    stored = weights[0].detach().float() if weights else torch.ones(size)
    for weight in (stored, stored + 1):
        norm = Norm(weight, epsilon)
        if agree(RmsNorm(kernels, norm)(rows), expected):
            return norm
    return None
