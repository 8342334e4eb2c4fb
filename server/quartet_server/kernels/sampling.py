"""From logits to tokens, where the logits are. The filters run in transformers' order: top-k, top-p, min-p."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quartet_server.kernels.cpu import library
from quartet_server.kernels.transfer import upload


class SamplingParams(NamedTuple):
    """`Draw` in api.h has the same fields."""

    temperature: float
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    point: float = 0.0
    """From 0 up to 1: where the token lies, when the chances are laid end to end in the order of their ids."""


def sample(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    """A token for each row of float32 logits. It never waits for a GPU."""
    if logits.is_cpu and (instruction_set := library.best()):
        return sample_natively(library.load(instruction_set), logits, options)
    return sample_in_torch(logits, options)


def sample_natively(kernels: ctypes.CDLL, logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    tokens, table = np.empty(len(options), np.int64), np.array(options, np.float64)
    logits, shape = logits.contiguous(), (len(options), logits.shape[1])
    kernels.qt_draw(library.address(logits, *shape), *shape, table.ctypes.data, tokens.ctypes.data)
    return torch.from_numpy(tokens)


def sample_in_torch(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    best = logits.argmax(-1)
    if not any(it.temperature for it in options):
        return best
    temperature, *_, point = _columns(options, logits.device)
    cumulative = weights(logits, options).cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, point * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    return torch.where(temperature[:, 0] > 0, drawn[:, 0], best)


def weights(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    """Each token's chance, scaled so that the best one's is 1; zero for those that are filtered out."""
    temperature, top_k, top_p, least, _ = _columns(options, logits.device)
    chances: Tensor = ((logits - logits.amax(-1, keepdim=True)) / temperature.where(temperature > 0, 1).float()).exp_()
    if any(it.top_k or it.top_p < 1 for it in options):
        ordered, last = chances.sort(descending=True).values, logits.shape[1] - 1
        kth = ordered.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        cumulative = ordered.masked_fill(ordered < kth, 0).cumsum(-1, dtype=torch.float64)
        needed = ordered.gather(1, torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp(max=last))
        least = torch.maximum(least, torch.where(top_p < 1, needed, kth))
    return chances.masked_fill_(chances < least.float(), 0)


def _columns(options: Sequence[SamplingParams], device: torch.device) -> Tensor:
    return upload(torch.tensor(options, dtype=torch.float64).T[..., None], device)
