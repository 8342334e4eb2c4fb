"""The blocks that one call to C++ runs whole: the feed-forward here, and what every kind of block shares.

A block is a first product, a core and a last product. It takes rows of the residual stream, and adds its result to
others, as a `Residual` says. Each constructor refuses sizes that do not fit together, since C++ checks nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.cpu.binding import Kernels, Pointer, Struct
from quartet_server.kernels.cpu.matrix import Chain, PackedMatrix

GateActivation = Literal["silu", "gelu", "gelu_pytorch_tanh", "relu_squared"]
Gating = Literal["ungated", "halves", "alternating"]


def require(fits: object, what: str) -> None:
    if not fits:
        raise ValueError(f"The sizes of {what} do not fit together.")


def norm_struct(kernels: Kernels, norm: Norm | None, *sizes: int) -> Struct:
    """Returns an `RmsNorm`, which points into the norm's weight. That must have one of these sizes."""
    if norm is None:
        return kernels.struct("RmsNorm", weight=kernels.null, size=0, epsilon=0)
    size = norm.weight.numel()
    require(size and size in sizes and norm.bias is None, "a norm and its rows")
    return kernels.struct("RmsNorm", weight=kernels.pointer(norm.weight, (size,)), size=size, epsilon=norm.epsilon)


def row_count(rows: Tensor, width: int) -> int:
    if rows.shape[-1] != width:
        raise ValueError(f"Expected rows of {width} numbers, not {tuple(rows.shape)}.")
    return rows.numel() // width


class RmsNorm:
    """An RMS norm by itself."""

    def __init__(self, kernels: Kernels, norm: Norm) -> None:
        self._kernels = kernels
        self.norm = norm
        self._size = norm.weight.numel()
        self._struct = norm_struct(kernels, norm, self._size)

    def __call__(self, rows: Tensor) -> Tensor:
        kernels = self._kernels
        rows = rows.contiguous()
        source = kernels.pointer(rows, rows.shape)
        output = torch.empty_like(rows)
        kernels.api.qt_rms_norm(self._struct, source, row_count(rows, self._size), kernels.unchecked_pointer(output))
        return output


class Residual:
    """What surrounds a block: `output += scale * after(block(before(hidden)))`."""

    def __init__(
        self, kernels: Kernels, width: int, before: Norm | None = None, after: Norm | None = None, scale: float = 1
    ) -> None:
        self._kernels = kernels
        self._norms = (before, after)
        self._width = width
        before_struct, after_struct = (norm_struct(kernels, norm, width) for norm in self._norms)
        self.struct = kernels.struct("Residual", before=before_struct[0], after=after_struct[0], scale=scale)

    def pointers(self, width: int, hidden: Tensor, output: Tensor) -> tuple[int, Pointer, Pointer]:
        """Returns the number of rows and both tensors' memory, once they are known to suit a block of this width."""
        require(width == self._width, "a block and its norms")
        shape = hidden.shape
        return row_count(hidden, width), self._kernels.pointer(hidden, shape), self._kernels.pointer(output, shape)


@dataclass(frozen=True)
class Gate:
    """The core of a feed-forward. `Gate` in `src/api.h` has the formula."""

    activation: GateActivation = "silu"
    gating: Gating = "halves"
    slope: float = 1
    offset: float = 0
    limit: float = math.inf

    def inputs_for(self, outputs: int) -> int:
        return outputs if self.gating == "ungated" else 2 * outputs

    def struct(self, kernels: Kernels) -> Struct:
        return kernels.struct(
            "Gate",
            activation=kernels.activations[self.activation],
            gating=kernels.gatings[self.gating],
            slope=self.slope,
            offset=self.offset,
            limit=self.limit,
        )

    def run(self, kernels: Kernels, inputs: Tensor, outputs: int) -> Tensor:
        rows = len(inputs)
        source = kernels.pointer(inputs, (rows, self.inputs_for(outputs)))
        output = torch.empty(rows, outputs)
        kernels.api.qt_gate(self.struct(kernels), source, rows, outputs, kernels.unchecked_pointer(output))
        return output


class FeedForward:
    """`down(gate(up(x)))`. If `weight` is given, the sigmoid of its one output scales the result."""

    def __init__(
        self,
        kernels: Kernels,
        up: Sequence[PackedMatrix],
        gate: Gate,
        down: PackedMatrix,
        weight: PackedMatrix | None = None,
    ) -> None:
        self._run = kernels.api.qt_feed_forward
        chain = Chain(kernels, up)
        self._parts = (chain, down, weight)
        self.width = chain.inputs
        is_gated = chain.struct[0].gated
        require(chain.outputs == (down.inputs if is_gated else gate.inputs_for(down.inputs)), "a feed-forward")
        require(down.outputs == self.width, "a feed-forward")
        require(weight is None or (weight.outputs, weight.inputs) == (1, self.width), "a feed-forward and its weight")
        self.struct = kernels.struct(
            "FeedForward",
            up=chain.struct[0],
            down=down.struct[0],
            gate=gate.struct(kernels)[0],
            weight=kernels.null if weight is None else weight.struct,
        )

    def __call__(self, residual: Residual, hidden: Tensor, output: Tensor) -> None:
        self._run(self.struct, residual.struct, *residual.pointers(self.width, hidden, output))
