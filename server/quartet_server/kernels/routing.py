"""Bringing each row to the experts that it has chosen, and their results back. The host learns nothing of them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routed(NamedTuple):
    """A copy of a row for each of its choices, sorted by expert. Those for other ranks' experts come last."""

    inputs: Tensor
    places: Tensor
    """Where each choice's copy is, as [rows, choices]."""
    ends: Tensor
    """Where each of this rank's experts' copies end, in int32."""


def route(hidden: Tensor, choices: Tensor, local: range) -> Routed:
    is_local = (choices >= local.start) & (choices < local.stop)
    experts, order = torch.where(is_local, choices, local.stop).flatten().sort()
    ids = torch.arange(local.start, local.stop, device=hidden.device)
    ends = torch.searchsorted(experts, ids, right=True, out_int32=True)
    places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=hidden.device))
    return Routed(hidden[order // choices.shape[1]], places.view(choices.shape), ends)


def combine(results: Tensor, routed: Routed, weights: Tensor) -> Tensor:
    """Sums each row's results from this rank's experts, under its `weights`."""
    is_local = routed.places < routed.ends[-1]
    return torch.where(is_local[..., None], results[routed.places] * weights[..., None], 0).sum(1).to(results.dtype)
