"""A layer's experts with their router, in one call to C++. `blocks` says what a block is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quartet_server.kernels.cpu.binding import Kernels, Struct
from quartet_server.kernels.cpu.blocks import Gate, Residual, require
from quartet_server.kernels.cpu.matrix import PackedMatrices


@dataclass(frozen=True)
class Router:
    """Chooses each row's experts. `Router` in `src/api.h` explains the fields."""

    weight: Tensor
    choices: int
    sigmoid: bool = False
    normalised: bool = True
    scale: float = 1
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1

    def struct(self, kernels: Kernels) -> Struct:
        experts, inputs = self.weight.shape
        require(0 < self.kept_groups <= self.groups and experts % self.groups == 0, "a router's groups")
        require(inputs and 0 < self.choices <= experts // self.groups * self.kept_groups, "a router")
        biases = {"bias": self.bias, "choice_bias": self.choice_bias}
        return kernels.struct(
            "Router",
            weight=kernels.pointer(self.weight, (experts, inputs)),
            **{
                name: kernels.null if bias is None else kernels.pointer(bias, (experts,))
                for name, bias in biases.items()
            },
            inputs=inputs,
            experts=experts,
            choices=self.choices,
            groups=self.groups,
            kept_groups=self.kept_groups,
            sigmoid=self.sigmoid,
            normalised=self.normalised,
            scale=self.scale,
        )

    def run(self, kernels: Kernels, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the choices and their weights, each as [rows, choices]."""
        struct = self.struct(kernels)
        rows = len(hidden)
        source = kernels.pointer(hidden, (rows, self.weight.shape[1]))
        choices = torch.empty(rows, self.choices, dtype=torch.int64)
        weights = torch.empty(rows, self.choices)
        kernels.api.qt_route(struct, source, rows, *map(kernels.unchecked_pointer, (choices, weights)))
        return choices, weights


class Experts:
    """One rank's experts, the first of which has the number `first`."""

    def __init__(self, kernels: Kernels, up: PackedMatrices, gate: Gate, down: PackedMatrices, first: int) -> None:
        self._kernels = kernels
        self._parts = (up, down)
        self.width = up.inputs
        count = len(up.matrices)
        require(count == len(down.matrices) and first >= 0, "the experts")
        require((up.outputs, up.inputs) == (gate.inputs_for(down.inputs), down.outputs), "the experts")
        self.struct = kernels.struct(
            "Experts", up=up.structs, down=down.structs, first=first, count=count, gate=gate.struct(kernels)[0]
        )

    def __call__(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Sums, for each row, the weighted results of those of its choices that are this rank's."""
        kernels = self._kernels
        rows, count = choices.shape
        hidden = hidden.contiguous()
        choices = choices.long().contiguous()
        weights = weights.float().contiguous()
        output = torch.empty_like(hidden)
        kernels.api.qt_chosen_experts(
            self.struct,
            kernels.pointer(choices, (rows, count), torch.int64),
            kernels.pointer(weights, (rows, count)),
            count,
            rows,
            kernels.pointer(hidden, (rows, self.width)),
            kernels.unchecked_pointer(output),
        )
        return output


class RoutedExperts:
    """The block of a router and its experts."""

    def __init__(self, kernels: Kernels, router: Router, experts: Experts) -> None:
        self._run = kernels.api.qt_routed_experts
        self._router = router
        self._router_struct = router.struct(kernels)
        self._experts = experts
        self.width = experts.width
        require(router.weight.shape[1] == self.width, "a router and its experts")

    def __call__(self, residual: Residual, hidden: Tensor, output: Tensor) -> None:
        pointers = residual.pointers(self.width, hidden, output)
        self._run(self._experts.struct, self._router_struct, residual.struct, *pointers)
