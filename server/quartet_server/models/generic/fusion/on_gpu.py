"""Puts one Triton kernel in the place of each RMS norm and each rotation, which take torch about ten.

Each is first tried on the host, on rows of very different sizes, beside the formula that the kernel computes.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from quartet_server.kernels.cuda import elementwise
from quartet_server.kernels.waits import on_host
from quartet_server.models.generic.fusion.norms import epsilon_of
from quartet_server.models.generic.fusion.recording import ROWS, agree, scripted_rows

_ROTATION = "apply_rotary_pos_emb"


def fuse_on_gpu(model: nn.Module, dtype: torch.dtype) -> Counter[str]:
    """Returns how many modules of each kind were given a kernel."""
    counts: Counter[str] = Counter()
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if form := _norm_form(module, dtype):
            module.forward = partial(_norm, module.forward, next(module.parameters()), form)
            counts["norm"] += 1
        elif forward := _with_our_rotation(type(module).forward):
            module.forward = MethodType(forward, module)
            counts["rotation"] += 1
    return counts


def _norm_form(module: nn.Module, dtype: torch.dtype) -> elementwise.NormForm | None:
    epsilon = epsilon_of(module)
    tensors = list(module.parameters())
    if (
        epsilon is None
        or list(module.children())
        or [(tensor.ndim, tensor.dtype) for tensor in tensors] != [(1, dtype)]
    ):
        return None
    on_cpu = copy.deepcopy(module).cpu()
    weight = tensors[0].detach().cpu().float()
    rows = scripted_rows(len(weight)).to(dtype)
    try:
        narrow = on_cpu(rows[None].clone())[0]
        wide = on_cpu.float()(rows[None].float())[0]
    except Exception:  # it needs other arguments, or another shape
        return None
    normed = functional.rms_norm(rows.float(), weight.shape, eps=epsilon)
    offset = next((offset for offset in (0, 1) if agree(normed * (weight + offset), wide)), None)
    if offset is None or narrow.dtype != dtype:
        return None
    rounds_first = torch.equal((normed.to(dtype) * (weight + offset)).to(dtype), narrow)
    return elementwise.NormForm(epsilon, offset, rounds_first)


def _norm(original: Callable[..., Any], weight: Tensor, form: elementwise.NormForm, *given: Any, **named: Any) -> Any:
    if named or len(given) != 1 or given[0].dtype != weight.dtype or given[0].shape[-1:] != weight.shape:
        return original(*given, **named)
    return elementwise.norm(given[0], weight, form)


@cache
def _with_our_rotation(forward: Any) -> FunctionType | None:
    """Returns a copy of an attention's forward that calls `_rotate`. Other models keep transformers' function."""
    if not isinstance(forward, FunctionType):
        return None
    names = forward.__globals__
    closure = forward.__closure__
    if _ROTATION in forward.__code__.co_names and _ROTATION in names:
        names = names | {_ROTATION: partial(_rotate, names[_ROTATION])}
    else:  # it may be a decorator's, and is then copied around a copy of what it wraps
        wrapped = getattr(forward, "__wrapped__", None)
        inner = _with_our_rotation(wrapped)
        if not (inner and closure):
            return None
        closure = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in closure)
    ours = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, closure)
    ours.__kwdefaults__ = forward.__kwdefaults__
    return ours


def _rotate(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """The usual arguments are queries and keys of [1, heads, rows, size], and two tables of [1, rows, width]."""
    if not named and [getattr(value, "ndim", None) for value in given] == [4, 4, 3, 3]:
        queries, keys, cos, sin = given
        rows, size = queries.shape[2:]
        is_usual = keys.shape[2:] == (rows, size) and cos.shape == sin.shape and cos.shape[:2] == (len(queries), rows)
        if is_usual and len(queries) == 1 and queries.dtype == keys.dtype:
            rotated = _rotated_width(original, size, cos.shape[2], queries.dtype, cos.dtype)
            if rotated:
                return elementwise.rotated(queries, keys, cos, sin, rotated)
    return original(*given, **named)


@cache
def _rotated_width(original: Callable[..., Any], size: int, width: int, dtype: torch.dtype, table_dtype: Any) -> int:
    """Returns how many of a head's numbers the function turns, in two halves, or 0 if it does something else."""
    with on_host():
        generator = torch.Generator().manual_seed(0)
        heads = [scripted_rows(size, generator)[None, None] for _ in range(2)]
        cos, sin = torch.randn(2, 1, ROWS, width, generator=generator)
        try:
            expected = original(*(tensor.clone() for tensor in heads), cos, sin)
            narrow = original(
                *(tensor.to(dtype, copy=True) for tensor in heads), cos.to(table_dtype), sin.to(table_dtype)
            )
        except Exception:
            return 0
        if [tensor.dtype for tensor in narrow] != [dtype, dtype]:
            return 0
        for copies in (1, 2):  # some tables have each angle only once
            tables = (cos.repeat(1, 1, copies), sin.repeat(1, 1, copies))
            if copies * width <= size and copies * width % 2 == 0:
                pairs = zip((_turned(tensor, *tables) for tensor in heads), expected, strict=True)
                if all(ours.shape == theirs.shape and agree(ours[0, 0], theirs[0, 0]) for ours, theirs in pairs):
                    return copies * width
        return 0


def _turned(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    part, rest = heads.tensor_split([cos.shape[-1]], -1)
    low, high = part.chunk(2, -1)
    return torch.cat([part * cos + torch.cat([-high, low], -1) * sin, rest], -1)
