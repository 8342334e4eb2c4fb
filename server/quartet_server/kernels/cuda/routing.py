"""`kernels.routing`, with one kernel for each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels import routing
from quartet_server.kernels.routing import Routed

MOST_COUNTED_CHOICES = 2048
"""Each choice finds its place by counting those before it. Beyond this many, torch's sort is quicker."""
_BLOCK = 1024


@triton.jit
def _sorting_keys(choices, indices, count, FIRST: tl.constexpr, EXPERTS: tl.constexpr):
    """Choices are sorted by expert, and then as they were. Other ranks' experts count as one more."""
    expert = tl.load(choices + indices, indices < count, -1).to(tl.int32) - FIRST
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS) * count + indices


@triton.jit(do_not_specialize=["count"])
def _route(
    hidden, choices, inputs, places, ends, count,
    FIRST: tl.constexpr, EXPERTS: tl.constexpr, CHOICES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """There is a program for each choice, and then one for each expert's end."""
    index = tl.program_id(0)
    key = tl.where(index < count, _sorting_keys(choices, index, count, FIRST, EXPERTS), (index - count + 1) * count)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        earlier += _sorting_keys(choices, first + tl.arange(0, BLOCK), count, FIRST, EXPERTS) < key
    place = tl.sum(earlier, 0)
    if index >= count:
        tl.store(ends + index - count, place)
        return
    tl.store(places + index, place)
    for first in tl.static_range(0, SIZE, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        row = tl.load(hidden + index // CHOICES * SIZE + columns, columns < SIZE)
        tl.store(inputs + place * SIZE + columns, row, columns < SIZE)


def route(hidden: Tensor, choices: Tensor, local: range) -> Routed:
    count = choices.numel()
    if not 0 < count <= MOST_COUNTED_CHOICES:
        return routing.route(hidden, choices, local)
    size = hidden.shape[1]
    places = hidden.new_empty(choices.shape, dtype=torch.int64)
    routed = Routed(hidden.new_empty(count, size), places, hidden.new_empty(len(local), dtype=torch.int32))
    _route[(count + len(local),)](
        hidden.contiguous(), choices.contiguous(), *routed, count,
        local.start, len(local), choices.shape[1], size, _BLOCK,
    )  # fmt: skip
    return routed


@triton.jit
def _combine(
    results, places, ends, weights, output,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(ends + EXPERTS - 1)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + row * CHOICES + choice)
        result = tl.load(results + place * SIZE + columns, (columns < SIZE) & (place < end), 0)
        total += result.to(tl.float32) * tl.load(weights + row * CHOICES + choice).to(tl.float32)
    tl.store(output + row * SIZE + columns, total, columns < SIZE)


def combine(results: Tensor, routed: Routed, weights: Tensor) -> Tensor:
    rows, choices = routed.places.shape
    size = results.shape[1]
    output = results.new_empty(rows, size)
    _combine[rows, triton.cdiv(size, _BLOCK)](
        results.contiguous(), routed.places, routed.ends, weights.contiguous(), output,
        len(routed.ends), choices, size, _BLOCK,
    )  # fmt: skip
    return output
