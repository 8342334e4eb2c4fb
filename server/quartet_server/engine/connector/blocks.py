"""The layout of a hand-off: who fetches which heads from whom, and in which blocks. Both sides work it out alike."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from quartet_server.engine.kvcache.spec import STATE_DTYPE, CacheShape
from quartet_server.kernels.fp8 import FP8
from quartet_server.wire.fetch import Fetch
from quartet_server.wire.messages import KvOffer
from quartet_server.wire.page_layout import WINDOW_ALIGNMENT

DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16, FP8)}
MOST_RUN_TOKENS = 512
"""A run of tokens leaves once all of it is computed. So a longer one would leave more to send after the last step."""


class KvBlock(NamedTuple):
    """The keys and values of some layers of one kind, for a run of tokens."""

    kind: int
    layers: range
    tokens: range
    shape: tuple[int, ...]
    dtype: torch.dtype


class StateBlock(NamedTuple):
    """A part of the recurrent state that follows from all of `tokens`."""

    start: int
    tokens: range
    shape: tuple[int, ...]
    dtype: torch.dtype = STATE_DTYPE


Block = KvBlock | StateBlock


def block_bytes(block: Block) -> int:
    return math.prod(block.shape) * block.dtype.itemsize


def describe(shape: CacheShape) -> str:
    """Words what two caches must have in common for one to take the other's KV."""
    kinds = [(*kind.shape.block(1), kind.window) for kind in shape.kinds]
    return f"{kinds} {shape.state_size}"


def plan_fetches(offer: KvOffer, wanted: list[tuple[int, int]], has_state: bool, rank: int) -> list[Fetch]:
    """Returns what a rank, which wants these heads of each kind, asks of each of the offering ranks.

    Where several of those hold the same, the fetching ranks spread over them. The leader always asks the leader.
    """
    senders = range(len(offer.heads))
    heads_by_sender = [[(0, 0)] * len(wanted) for _ in senders]
    for kind, (head, end) in enumerate(wanted):
        while head < end:
            holders = [sender for sender in senders if head in range(*offer.heads[sender][kind])]
            if not holders:
                raise ValueError(f"no rank holds head {head}")
            sender = holders[rank % len(holders)]
            heads_by_sender[sender][kind] = (head, min(end, offer.heads[sender][kind][1]))
            head = heads_by_sender[sender][kind][1]
    fetches = [
        Fetch(offer.ticket, sender, heads, state=has_state and sender == rank % len(senders))
        for sender, heads in enumerate(heads_by_sender)
    ]
    return [fetch for fetch in fetches if fetch.state or any(first < end for first, end in fetch.heads)]


def plan_blocks(shape: CacheShape, offer: KvOffer, fetch: Fetch) -> Iterator[Block]:
    """Yields the blocks of one fetch in the order in which they are sent, which is that in which they are computed."""
    dtype = DTYPES[offer.dtype]
    shapes = {
        index: replace(kind.shape, heads=end - first)
        for index, (kind, (first, end)) in enumerate(zip(shape.kinds, fetch.heads, strict=True))
        if first < end
    }
    layer_bytes = {index: kind.size // kind.layers * dtype.itemsize for index, kind in shapes.items()}
    run = _run_tokens(
        sum(kind.size for kind in shapes.values()) * dtype.itemsize, max(layer_bytes.values(), default=0), offer
    )
    for run_start in range(offer.start // run * run, offer.end, run):
        for index, kind in shapes.items():
            start = max(run_start, offer.start, offer.window_start if shape.kinds[index].window else 0)
            tokens = range(start, min(run_start + run, offer.end))
            if not tokens:
                continue
            most_layers = max(1, offer.block_bytes // (len(tokens) * layer_bytes[index]))
            for first in range(0, kind.layers, most_layers):
                layers = range(first, min(first + most_layers, kind.layers))
                yield KvBlock(index, layers, tokens, (len(layers), *kind.block(len(tokens))[1:]), dtype)
    part_size = offer.block_bytes // STATE_DTYPE.itemsize
    for start in range(0, shape.state_size if fetch.state else 0, part_size):
        yield StateBlock(start, range(offer.end), (min(part_size, shape.state_size - start),))


def _run_tokens(token_bytes: int, layer_bytes: int, offer: KvOffer) -> int:
    """A run is whole pages of every backend, which are copied fastest, unless one layer of those is too large."""
    run = MOST_RUN_TOKENS
    while run > 1 and run * (token_bytes if run > WINDOW_ALIGNMENT else layer_bytes) > offer.block_bytes:
        run //= 2
    return run
