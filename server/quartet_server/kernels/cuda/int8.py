"""Products with int8 weights, which are widened in registers. Inputs keep their own width."""

import math

import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.int8 import GROUP
from quartet_server.kernels.reference import Int8Matrix


@triton.jit(do_not_specialize=["count"])
def _multiply(inputs, levels, scales, bias, output, count, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
              GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # fmt: skip
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for group in range(groups):
        depths = group * GROUP + tl.arange(0, GROUP)
        given = (rows < count)[:, None] & (depths < INPUTS)[None, :]
        block = tl.load(inputs + rows[:, None] * INPUTS + depths[None, :], given, 0)
        weights = tl.load(
            levels + columns[None, :] * (groups * GROUP) + depths[:, None], (columns < OUTPUTS)[None, :], 0
        )
        scale = tl.load(scales + columns * groups + group, columns < OUTPUTS, 0).to(tl.float32)
        sums += tl.dot(block, weights.to(block.dtype), input_precision="ieee") * scale[None, :]
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS, 0).to(tl.float32)[None, :]
    tl.store(
        output + rows[:, None] * OUTPUTS + columns[None, :],
        sums,
        (rows < count)[:, None] & (columns < OUTPUTS)[None, :],
    )


class CudaInt8Matrix(Int8Matrix):
    def forward(self, inputs: Tensor) -> Tensor:
        count, outputs = math.prod(inputs.shape[:-1]), len(self.levels)
        output = inputs.new_empty(*inputs.shape[:-1], outputs)
        rows, columns = (16, 32) if count <= 16 else (64, 64)
        _multiply[triton.cdiv(count, rows), triton.cdiv(outputs, columns)](
            inputs.contiguous(),
            self.levels,
            self.scales,
            self.bias,
            output,
            count,
            self.inputs,
            outputs,
            GROUP,
            rows,
            columns,
        )
        return output
