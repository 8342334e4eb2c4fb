"""A recurrent layer, in one call to C++, on its states where they lie. `blocks` says what a block is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cpu.binding import Kernels, Pointer, Struct
from quartet_server.kernels.cpu.blocks import Residual, require
from quartet_server.kernels.cpu.matrix import Chain, PackedMatrix

Recurrence = Literal["short_convolution", "delta_rule", "state_space"]


class States:
    """The recurrent states of a batch's sequences. `memory` is [pages, floats], and each table is a state's pages."""

    def __init__(self, kernels: Kernels, memory: Tensor, tables: Sequence[Sequence[int]], batch: Batch) -> None:
        pages, page_size = memory.shape
        array = np.array(tables, dtype=np.int32)
        self._parts = (memory, array, batch)
        is_dense = memory.dtype == torch.float32 and memory.is_cpu and memory.stride(1) == 1
        require(is_dense and array.ndim == 2 and len(array) == len(batch.spans), "the states and their batch")
        require(array.size and array.view(np.uint32).max() < pages, "the states and their pages")
        require(all(span.rows > 0 for span in batch.spans), "the states and their rows")
        self.size = page_size * array.shape[1]
        self.rows = int(batch.starts[-1])
        self.struct = kernels.struct(
            "States",
            memory=kernels.unchecked_pointer(memory),
            page_stride=memory.stride(0),
            page_size=page_size,
            tables=kernels.array_pointer(array),
            starts=kernels.array_pointer(batch.starts),
            lengths=kernels.array_pointer(batch.lengths),
            sequences=len(array),
            table_width=array.shape[1],
        )


@dataclass(frozen=True)
class MixerCore:
    """What lies between a mixer's two products. `MixerCore` in `src/api.h` explains the fields."""

    recurrence: Recurrence
    taps: Tensor
    tap_bias: Tensor | None
    convolution_start: int
    recurrent_start: int = 0
    heads: int = 0
    key_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    rates: Tensor | None = None
    step_bias: Tensor | None = None
    skip: Tensor | None = None
    step_limits: tuple[float, float] = (0, math.inf)
    norm: Norm | None = None
    norm_size: int = 0

    @property
    def outputs(self) -> int:
        return self.taps.shape[1] if self.recurrence == "short_convolution" else self.heads * self.value_size

    @property
    def inputs(self) -> int:
        channels = self.taps.shape[1]
        if self.recurrence == "short_convolution":
            return 3 * channels
        return channels + self.outputs + self.heads * (2 if self.recurrence == "delta_rule" else 1)

    @property
    def state_end(self) -> int:
        recurrent_end = self.recurrent_start + self.heads * self.key_size * self.value_size
        return max(self.convolution_start + self.taps.numel(), recurrent_end)

    def struct(self, kernels: Kernels) -> Struct:
        tap_count, channels = self.taps.shape
        self._check()

        def pointer(tensor: Tensor | None, size: int) -> Pointer:
            return kernels.null if tensor is None else kernels.pointer(tensor, (size,))

        norm = self.norm
        norm_weight = pointer(norm.weight if norm else None, self.value_size if self.skip is None else self.outputs)
        return kernels.struct(
            "MixerCore",
            recurrence=kernels.recurrences[self.recurrence],
            taps=kernels.pointer(self.taps, (tap_count, channels)),
            tap_bias=pointer(self.tap_bias, channels),
            channels=channels,
            tap_count=tap_count,
            convolution_start=self.convolution_start,
            recurrent_start=self.recurrent_start,
            heads=self.heads,
            key_heads=self.key_heads,
            key_size=self.key_size,
            value_size=self.value_size,
            rates=pointer(self.rates, self.heads),
            step_bias=pointer(self.step_bias, self.heads),
            skip=pointer(self.skip, self.heads),
            least_step=self.step_limits[0],
            most_step=self.step_limits[1],
            norm=(norm_weight, self.norm_size, norm.epsilon if norm else 0),
        )

    def _check(self) -> None:
        require(self.taps.numel() and min(self.convolution_start, self.recurrent_start) >= 0, "a convolution")
        if self.recurrence == "short_convolution":
            return
        require(min(self.heads, self.key_heads, self.key_size, self.value_size) > 0, "a mixer's heads")
        require(self.heads % self.key_heads == 0, "a mixer's heads")
        require(self.taps.shape[1] == 2 * self.key_heads * self.key_size + self.outputs, "a mixer's channels")
        require(self.norm and self.rates is not None and self.step_bias is not None, "a mixer's parameters")
        require((self.skip is not None) == (self.recurrence == "state_space"), "a mixer's parameters")
        require(self.norm_size > 0 and self.outputs % self.norm_size == 0, "a mixer and its norm")

    def run(self, kernels: Kernels, inputs: Tensor, states: States) -> Tensor:
        struct = self.struct(kernels)
        require(self.state_end <= states.size, "a mixer and its states")
        inputs = inputs.clone()
        source = kernels.pointer(inputs, (states.rows, self.inputs))
        output = torch.empty(states.rows, self.outputs)
        kernels.api.qt_mix(struct, states.struct, source, kernels.unchecked_pointer(output))
        return output


class Mixer:
    """The block of a recurrent layer."""

    def __init__(self, kernels: Kernels, first: Sequence[PackedMatrix], core: MixerCore, out: PackedMatrix) -> None:
        self._run = kernels.api.qt_mixer
        chain = Chain(kernels, first)
        self._parts = (chain, core, out)
        self._state_end = core.state_end
        self.width = chain.inputs
        require((chain.outputs, out.inputs, out.outputs) == (core.inputs, core.outputs, self.width), "a mixer")
        self._struct = kernels.struct("Mixer", first=chain.struct[0], out=out.struct[0], core=core.struct(kernels)[0])

    def __call__(self, residual: Residual, hidden: Tensor, output: Tensor, states: States) -> None:
        rows, source, target = residual.pointers(self.width, hidden, output)
        require(rows == states.rows and self._state_end <= states.size, "a mixer and its states")
        self._run(self._struct, residual.struct, states.struct, source, target)
