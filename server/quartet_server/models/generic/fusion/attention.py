"""Recognises an attention block."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.blocks import Residual
from quartet_server.kernels.cpu.self_attention import Heads, Rotary, SelfAttention
from quartet_server.models.generic.fusion.parts import Block, products_of
from quartet_server.models.generic.fusion.recording import ROWS, Attended, Call, agree
from quartet_server.models.generic.paged import PagedPass


def recognise_attention(kernels: Kernels, call: Call, norms: Mapping[Call, Norm]) -> Block | None:
    products = products_of(call)
    if not products or len(call.attended) != 1 or call.states:
        return None
    (attended,) = call.attended
    if attended.attention.selected is not None or attended.keys.shape != attended.values.shape:
        return None
    rotary = next(filter(_is_rotary, call.arguments.values()), None)
    head_norms = [norms[child] for child in call.children if child in norms]
    qkv = products.core_input
    fitting = (
        heads for heads in _candidates(attended, qkv.shape[1], rotary, head_norms) if heads.width == qkv.shape[1]
    )
    heads = next((heads for heads in fitting if _places_alike(kernels, heads, qkv, rotary, attended)), None)
    if not heads or not agree(_gated(heads, qkv, attended.result).flatten(1), products.core_result):
        return None
    block = SelfAttention(kernels, products.first_matrices, heads, attended.attention, products.last)

    def run(residual: Residual, hidden: Tensor, output: Tensor, paged_pass: PagedPass, rotary: Rotary | None) -> None:
        block(residual, hidden, output, paged_pass.next_place(), rotary)

    return Block(run, products.is_shard, needs_pass=True, rotary=None if heads.pairs == "neither" else rotary)


def _is_rotary(value: object) -> bool:
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return all(
        isinstance(table, Tensor) and table.dtype == torch.float32 and table.shape[:-1] == (1, ROWS) for table in value
    )


def _candidates(attended: Attended, width: int, rotary: Rotary | None, norms: list[Norm]) -> Iterator[Heads]:
    _, query_heads, size = attended.queries.shape
    plain = Heads(query_heads, attended.keys.shape[1], size, "neither", 0)
    plain = replace(plain, gated=plain.width != width)
    if len(norms) == 2:
        query_norm, key_norm = norms
        if len(query_norm.weight) not in (size, query_heads * size):
            return
        if len(key_norm.weight) not in (size, plain.kv_heads * size):
            return
        plain = replace(plain, query_norm=query_norm, key_norm=key_norm)
    table_width = rotary[0].shape[-1] if rotary else 0
    if 0 < table_width <= size:
        yield replace(plain, pairs="halves_of_head", rotated=table_width)
        yield replace(plain, pairs="neighbours", rotated=table_width)
    if 0 < 2 * table_width <= size:
        yield replace(plain, pairs="halves_on_half_tables", rotated=2 * table_width)
    yield plain


def _places_alike(kernels: Kernels, heads: Heads, qkv: Tensor, rotary: Rotary | None, attended: Attended) -> bool:
    placed = heads.place(kernels, qkv, rotary and (rotary[0].contiguous(), rotary[1].contiguous()))
    expected = (attended.queries, attended.keys, attended.values)
    return all(agree(ours, theirs.flatten(1)) for ours, theirs in zip(placed, expected, strict=True))


def _gated(heads: Heads, qkv: Tensor, result: Tensor) -> Tensor:
    """Returns what the native block would give its last matrix, for this result of attention."""
    if not heads.gated:
        return result
    gates: Tensor = qkv.unflatten(1, (-1, heads.size))[:, 1 : 2 * heads.query_heads : 2]
    return result * gates.sigmoid()
