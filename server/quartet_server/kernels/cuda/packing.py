"""How a quantised weight lies on a GPU, so that its product reads whole words and one scale for each tile.

A tile is 16 inputs. A word holds one code of each of several tiles, so one shift turns 16 words into a tile. The
inputs are put in such an order, and so padded, that no tile has inputs of two groups. Most weights have it already.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.bit_fields import plane_bits
from quartet_server.kernels.quantized import QuantizedWeight, code_bits
from quartet_server.kernels.transfer import upload_weight

TILE = 16
WORD_BITS = 32
_CODES_AT_ONCE = 32 << 20


class Packing(NamedTuple):
    """The order of a weight's inputs. A place is a position in that order."""

    places: Tensor | None
    """Each input's place, or None if it keeps its own."""
    width: int
    """The number of places."""
    group_run: int
    """How many places share an entry of a table by group. It is a power of two."""
    groups: Tensor
    """The group of each such run."""
    block_run: int
    blocks: Tensor


def packing_of(weight: QuantizedWeight) -> Packing:
    groups = weight.groups.cpu().long()
    sizes = groups.bincount()
    padded_sizes = -(-sizes // TILE) * TILE
    order = groups.argsort(stable=True)
    places = torch.empty_like(order)
    places[order] = (
        torch.arange(len(order)) + ((padded_sizes - sizes).cumsum(0) - (padded_sizes - sizes))[groups[order]]
    )
    width = int(places.max()) + 1
    # A product takes all the tiles of a word at once, so the last group reaches to the end of the last word.
    padded_sizes[-1] += -int(padded_sizes.sum()) % (TILE * WORD_BITS // plane_bits(code_bits(weight.encoding))[0])
    by_place = torch.arange(len(sizes)).repeat_interleave(padded_sizes)
    blocks = by_place * 0 if weight.blocks is None else weight.blocks.cpu().long()[by_place]
    keeps_order = torch.equal(places, torch.arange(len(places)))
    return Packing(None if keeps_order else places, width, *_runs(by_place), *_runs(blocks))


def _runs(values: Tensor) -> tuple[int, Tensor]:
    """Returns the largest power of two at whose multiples alone the values change, and the value of each such run."""
    changes = (values.diff().nonzero()[:, 0] + 1).tolist()
    divisor = math.gcd(*changes, 1 << len(values).bit_length())
    return divisor, values[::divisor]


def packed_words(weight: QuantizedWeight, packing: Packing, device: torch.device) -> list[Tensor]:
    """Returns the one or two planes of the codes, each as [words of a tile's input, outputs, TILE] in int32."""
    low_bits, high_bits = plane_bits(code_bits(weight.encoding))
    planes = [(0, low_bits), (low_bits, high_bits)] if high_bits else [(0, low_bits)]
    words = [
        torch.empty(-(-packing.width * bits // (TILE * WORD_BITS)), len(weight), TILE, dtype=torch.int32, device=device)
        for _, bits in planes
    ]
    at_once = max(1, _CODES_AT_ONCE // packing.width)
    for start in range(0, len(weight), at_once):
        codes = upload_weight(weight.codes[start : start + at_once], device, torch.uint8)
        if packing.places is not None:
            codes = codes.new_zeros(len(codes), packing.width).index_copy_(1, packing.places.to(device), codes)
        for (shift, bits), plane in zip(planes, words, strict=True):
            plane[:, start : start + at_once] = _in_words(codes >> shift & (1 << bits) - 1, bits).transpose(0, 1)
    return words


def _in_words(fields: Tensor, bits: int) -> Tensor:
    """From [outputs, places] to [outputs, words, TILE]."""
    per_word = WORD_BITS // bits
    tiles = functional.pad(fields, (0, -fields.shape[1] % (TILE * per_word))).view(len(fields), -1, per_word, TILE)
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=fields.device)
    return (tiles.int() << shifts[:, None]).sum(2, dtype=torch.int32)
