"""Sampling with no sort and no wait. One program takes one row.

Top-k and top-p are each a threshold on the weights. Floats that are not negative are ordered as their bits are, so a
threshold is found two bits at a time, by counting or summing what would pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _threshold(weights, goal, COUNTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the highest weight, up to 1, from which on the weights' number or sum reaches the goal."""
    columns = tl.arange(0, BLOCK)
    found = tl.zeros([], tl.int32)
    for done in range(15):  # 1 is below 2^30 as bits
        step = 1 << (28 - 2 * done)
        low = tl.zeros([BLOCK], tl.float32)
        middle = tl.zeros([BLOCK], tl.float32)
        high = tl.zeros([BLOCK], tl.float32)
        for first in range(0, SIZE, BLOCK):
            weight = tl.load(weights + first + columns, first + columns < SIZE, 0)
            bits = weight.to(tl.int32, bitcast=True)
            share = tl.full([BLOCK], 1, tl.float32) if COUNTS else weight
            low += tl.where(bits >= found + step, share, 0)
            middle += tl.where(bits >= found + 2 * step, share, 0)
            high += tl.where(bits >= found + 3 * step, share, 0)
        reached = (tl.sum(low.to(tl.float64), 0) >= goal).to(tl.int32)
        reached += (tl.sum(middle.to(tl.float64), 0) >= goal).to(tl.int32)
        reached += (tl.sum(high.to(tl.float64), 0) >= goal).to(tl.int32)
        found += reached * step
    return tl.minimum(found.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _passing(weights, first, threshold, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    columns = first + tl.arange(0, BLOCK)
    weight = tl.load(weights + columns, columns < SIZE, 0)
    return tl.where(weight >= threshold, weight, 0).to(tl.float64)


@triton.jit
def _total(weights, threshold, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros([], tl.float64)
    for first in range(0, SIZE, BLOCK):
        total += tl.sum(_passing(weights, first, threshold, SIZE, BLOCK), 0)
    return total


@triton.jit
def _sample(all_weights, fields, tokens, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`fields` has those of `SamplingParams` for each row. The token of a greedy row is left as it is."""
    row = tl.program_id(0).to(tl.int64)
    if tl.load(fields + 5 * row) == 0:
        return
    weights = all_weights + row * SIZE
    top_k = tl.load(fields + 5 * row + 1)
    top_p = tl.load(fields + 5 * row + 2)
    threshold = tl.zeros([], tl.float32)
    if top_k > 0:
        threshold = _threshold(weights, top_k, True, SIZE, BLOCK)
    if top_p < 1:
        goal = top_p * _total(weights, threshold, SIZE, BLOCK)
        threshold = tl.maximum(threshold, _threshold(weights, goal, False, SIZE, BLOCK))
    threshold = tl.maximum(threshold, tl.load(fields + 5 * row + 3).to(tl.float32))

    point = tl.load(fields + 5 * row + 4) * _total(weights, threshold, SIZE, BLOCK)
    before = tl.zeros([], tl.float64)
    for first in range(0, SIZE, BLOCK):
        passing = _passing(weights, first, threshold, SIZE, BLOCK)
        after = before + tl.sum(passing, 0)
        if (before <= point) & (point < after):
            begins = before + tl.cumsum(passing, 0) - passing
            places = tl.arange(0, BLOCK)
            last_begun = tl.max(tl.where((passing > 0) & (begins <= point), places, -1), 0)
            first_passing = tl.min(tl.where(passing > 0, places, BLOCK), 0)  # in case of rounding
            tl.store(tokens + row, first + tl.maximum(last_begun, first_passing))
        before = after


def sample_into(tokens: Tensor, weights: Tensor, fields: Tensor) -> None:
    """Sets the token of each row that has a temperature. `fields` are those of `SamplingParams`, in float64."""
    assert fields.dtype == torch.float64 and fields.shape == (len(weights), 5)
    rows, size = weights.shape
    block = min(_BLOCK, triton.next_power_of_2(size))
    _sample[(rows,)](weights.contiguous(), fields.contiguous(), tokens, size, block, num_warps=16)
