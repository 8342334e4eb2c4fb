"""Recognises a layer that only norms its rows, runs blocks on them, and adds their results to the rows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.blocks import Residual
from quartet_server.models.generic.fusion.parts import Block
from quartet_server.models.generic.fusion.recording import Call, agree, same


class Sublayer(NamedTuple):
    """Blocks that read the same rows, and whose results are all added to them."""

    residual: Residual
    blocks: list[Block]


def recognise_layer(
    kernels: Kernels, call: Call, norms: Mapping[Call, Norm], blocks: Mapping[Call, list[Block]]
) -> list[Sublayer] | None:
    waiting = [child for child in call.children if not isinstance(child.module, torch.nn.Dropout | torch.nn.Identity)]
    hidden = call.input
    sublayers = []
    while waiting:
        before = waiting.pop(0) if waiting[0] in norms and same(waiting[0].input, hidden) else None
        terms = []
        while waiting and waiting[0] in blocks and same(waiting[0].input, before.result if before else hidden):
            terms.append(waiting.pop(0))
        if not terms or any(term.result.shape != hidden.shape for term in terms):
            return None
        result = torch.stack([term.result for term in terms]).sum(0)
        native = [block for term in terms for block in blocks[term]]
        after = waiting.pop(0) if waiting and waiting[0] in norms and same(waiting[0].input, result) else None
        if any(block.is_shard for block in native) or (after and len(native) > 1):
            return None
        following = waiting[0].input if waiting else call.result
        scale = _scale(call.module, hidden, after.result if after else result, following)
        before_norm, after_norm = (norms[norm] if norm else None for norm in (before, after))
        if scale is None or any(norm and len(norm.weight) != hidden.shape[1] for norm in (before_norm, after_norm)):
            return None
        sublayers.append(Sublayer(Residual(kernels, hidden.shape[1], before_norm, after_norm, scale), native))
        hidden = following
    return sublayers or None


def _scale(layer: object, hidden: Tensor, result: Tensor, following: Tensor) -> float | None:
    """Returns the factor with which the result was added: 1, or one of the layer's own numbers."""
    scales = [1.0, *(value for value in vars(layer).values() if isinstance(value, float))]
    return next((scale for scale in scales if agree(hidden + scale * result, following, 1e-6)), None)
