"""Turns a fuzzer's bytes into the native kernels' arguments, a few of which then do not agree with the others."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from quartet_server.kernels.backend import Attention, KvPool, KvShape, Projection
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu.native import NativeBackend

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ODD_NUMBERS = (0.0, 1.0, -1.0, 1e-45, 3e38, math.inf, -math.inf, math.nan)
_RARELY = 250  # a byte from this on chooses something wrong

T = TypeVar("T")


class Choices:
    """Reads an input as a series of choices, a byte for each. Once it has run out, each choice is the first."""

    def __init__(self, data: bytes) -> None:
        self._bytes = iter(data)

    def of(self, options: Sequence[T]) -> T:
        return options[next(self._bytes, 0) % len(options)]

    def size(self, most: int) -> int:
        return self.near(self.of(range(1, most + 1)))

    def near(self, right: int) -> int:
        """Returns the number, or rarely one that is wrong. It is never negative."""
        return self.of((0, right // 2, right + 1, right + 3)) if self._rarely() else right

    def index(self, count: int) -> int:
        return self.of((-1, count, count + 1000)) if self._rarely() or not count else self.of(range(count))

    def number(self, usual: float) -> float:
        return self.of(_ODD_NUMBERS) if self._rarely() else usual

    def tensor(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = torch.randn([self.near(size) for size in shape])
        tensor.view(-1)[:: self.of((1, 7, 1000))] *= self.number(1.0)
        return tensor.to(dtype)

    def _rarely(self) -> bool:
        return next(self._bytes, 0) >= _RARELY


def any_projection(choose: Choices, outputs: int, inputs: int) -> Projection:
    weight = choose.tensor(outputs, inputs, dtype=choose.of(DTYPES))
    return Projection(choose.of((weight, weight.T.contiguous().T)), choose.of((None, choose.tensor(outputs))))


def any_pool_and_batch(choose: Choices, backend: NativeBackend) -> tuple[KvPool, Batch]:
    shape = KvShape(choose.size(2), choose.size(3), choose.size(80))
    pool = backend.pool(shape, choose.size(6), choose.of(DTYPES))
    spans = []
    for _ in range(choose.size(3)):
        length = choose.size(100)
        pages = [choose.index(pool.pages) for _ in range(choose.near(math.ceil(length / pool.page_size)))]
        spans.append(Span(pages, choose.size(length or 1), length))
    return pool, Batch(spans, pool.page_size)


def any_attention(choose: Choices) -> Attention:
    window = choose.of((None, choose.index(100)))
    softcap = choose.of((None, choose.number(30.0)))
    chunk = choose.of((None, choose.index(100)))
    sinks = choose.of((None, None, choose.tensor(choose.size(8))))
    return Attention(choose.number(0.2), choose.of((True, False)), window, softcap, chunk, sinks)
