"""Sampling tokens from logits, on the device that holds them.

The filters run in transformers' order: top-k, top-p, min-p. Nothing here is random: the caller supplies each row's
random number.

A logit that is NaN rules its token out. Under tied weights, one broken embedding gives every row such a logit, and only
the requests that hold that token need fail. A row whose top logit is not finite gets `NO_TOKEN`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cuda.support import triton_problem
from quartet_server.kernels.transfer import upload

NO_TOKEN = -1
CANDIDATES = 1024
"""Plain torch looks for a threshold among this many of a row's largest weights, and sorts only if it is not there."""


class SamplingParams(NamedTuple):
    """How one row's token is sampled. The native kernel's struct of this name is filled from it, field by name."""

    temperature: float
    """A temperature of 0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    point: float = 0.0
    """The random number, from 0 up to 1: where the token lies, with the probabilities end to end in order of id."""


def sample(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    """Samples a token for each row of float32 logits. With the Triton kernels, this never waits for the GPU."""
    instruction_set = library.best() if logits.is_cpu else None
    if instruction_set:
        return sample_natively(library.load(instruction_set), logits, options)
    if logits.is_cuda and triton_problem(logits.device) is None:
        return sample_in_triton(logits, options)
    return sample_in_torch(logits, options)


def sample_natively(kernels: Kernels, logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    logits = logits.contiguous()
    rows = len(options)
    vocabulary = logits.shape[1]
    params = kernels.struct_array("SamplingParams", list(map(_native_fields(kernels), options)))
    tokens = np.empty(rows, np.int64)
    kernels.api.qt_sample(
        kernels.pointer(logits, (rows, vocabulary)), rows, vocabulary, params, kernels.array_pointer(tokens)
    )
    return torch.from_numpy(tokens)


@cache
def _native_fields(kernels: Kernels) -> Callable[[SamplingParams], tuple[float, ...]]:
    """A function that reads the fields of the header's struct from a `SamplingParams`, in the header's order."""
    return attrgetter(*kernels.header.fields("SamplingParams"))


def sample_in_triton(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    from quartet_server.kernels.cuda.sampling import sample_into  # here, because it imports Triton

    logits = without_nan(logits)
    top, tokens = logits.max(-1)
    if any(params.temperature for params in options):
        fields = upload(torch.tensor(options, dtype=torch.float64), logits.device)
        sample_into(tokens, _unfiltered_weights(logits, fields[:, :1]), fields)
    return tokens.where(top.isfinite(), NO_TOKEN)


def sample_in_torch(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    logits = without_nan(logits)
    top, tokens = logits.max(-1)
    if any(params.temperature for params in options):
        tokens = _sample_warm_rows(logits, options, greedy=tokens)
    return tokens.where(top.isfinite(), NO_TOKEN)


def without_nan(logits: Tensor) -> Tensor:
    """Returns a copy of the logits in which each NaN is minus infinity."""
    return logits.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)


def _sample_warm_rows(logits: Tensor, options: Sequence[SamplingParams], greedy: Tensor) -> Tensor:
    temperature, *_, point = _columns(options, logits.device)
    last = logits.shape[1] - 1
    cumulative = weights(logits, options).cumsum(-1, dtype=torch.float64)
    sampled = torch.searchsorted(cumulative, point * cumulative[:, -1:], right=True).clamp(max=last)
    return torch.where(temperature[:, 0] > 0, sampled[:, 0], greedy)


def weights(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    """Each token's probability, scaled so that the likeliest one's is 1. A token that is filtered out has 0.

    On that scale every filter is a threshold, and min-p is its own.
    """
    temperature, top_k, top_p, min_p, _ = _columns(options, logits.device)
    scaled = _unfiltered_weights(logits, temperature)
    threshold = min_p
    if any(params.top_k or params.top_p < 1 for params in options):
        candidates = min(logits.shape[1], max(CANDIDATES, *(params.top_k for params in options)))
        found = _threshold(scaled, top_k, top_p, candidates)
        if found.isnan().any():
            found = _threshold(scaled, top_k, top_p, logits.shape[1])
        threshold = torch.maximum(min_p, found)
    return scaled.masked_fill_(scaled < threshold.float(), 0)


def _unfiltered_weights(logits: Tensor, temperature: Tensor) -> Tensor:
    divisor = temperature.where(temperature > 0, 1).float()
    scaled: Tensor = (logits - logits.amax(-1, keepdim=True)).div_(divisor).exp_()
    return scaled


def _threshold(scaled: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """Returns each row's threshold for top-k and top-p, or NaN if it is not among the `candidates` largest."""
    last = candidates - 1
    ordered = scaled.topk(candidates).values
    top_k_threshold = ordered.gather(1, (top_k - 1).clamp(0, last).long()).where(top_k > 0, 0)
    total = scaled.masked_fill(scaled < top_k_threshold, 0).sum(-1, keepdim=True, dtype=torch.float64)
    cumulative = ordered.masked_fill(ordered < top_k_threshold, 0).cumsum(-1, dtype=torch.float64)
    index = torch.searchsorted(cumulative, top_p * total)
    top_p_threshold = torch.maximum(top_k_threshold, ordered.gather(1, index.clamp(max=last)))
    if candidates < scaled.shape[1]:
        top_p_threshold = top_p_threshold.where(index <= last, torch.nan)
    return torch.where(top_p < 1, top_p_threshold, top_k_threshold)


def _columns(options: Sequence[SamplingParams], device: torch.device) -> Tensor:
    """The options as [fields, rows, 1], so that each field broadcasts against the logits."""
    return upload(torch.tensor(options, dtype=torch.float64).T[..., None], device)
