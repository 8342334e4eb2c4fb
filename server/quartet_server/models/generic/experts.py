"""Mixtures of experts: the tokens are grouped by expert, and each expert's matrices run once, on its own group.

Under tensor parallelism each rank holds some whole experts, and the ranks' results are summed. The model's own code
still routes the tokens and applies the activation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quartet_server.kernels import routing
from quartet_server.kernels.backend import Projection
from quartet_server.models.sharding import Sharder

ReadExpert = Callable[[str, int], Projection]
"""Reads one expert's matrix from a stack, by name. It lies as in the module, or as [outputs, inputs] if quantised."""

# Llama 4 is older than transformers' interface for experts. Its block runs every expert on every token.
_LLAMA4_BLOCK = "Llama4TextMoe"
_LLAMA4_EXPERTS = "Llama4TextExperts"


def is_experts(module: nn.Module) -> bool:
    """Tells whether a module is a layer's experts, in the form that transformers' interface for them has."""
    return hasattr(module, "has_post_expert_norm") or type(module).__name__ == _LLAMA4_EXPERTS


def is_transposed(experts: Any) -> bool:
    """Tells whether the module's stacks are [experts, inputs, outputs]."""
    return type(experts).__name__ == _LLAMA4_EXPERTS or bool(experts.is_transposed)


def group_experts(block: Any, experts: Any, read: ReadExpert, sharder: Sharder) -> None:
    """Replaces the stacked weights of `experts`, which is a child of `block`, with this rank's matrices."""
    is_llama4 = type(block).__name__ == _LLAMA4_BLOCK
    up_name = "gate_up_proj" if is_llama4 or experts.has_gate else "up_proj"
    local = range(len(experts.down_proj))[sharder.tp_group.cut(len(experts.down_proj))]

    def read_local(name: str, index: int) -> Projection:
        projection = read(name, local[index])
        if is_transposed(experts) and isinstance(projection.weight, Tensor):
            return Projection(projection.weight.T, projection.bias, projection.names)
        return projection

    grouped = GroupedExperts(local, sharder, partial(read_local, up_name), partial(read_local, "down_proj"))
    for name in (up_name, "down_proj"):
        delattr(experts, name)
        if hasattr(experts, f"{name}_bias"):
            delattr(experts, f"{name}_bias")
    experts.grouped = grouped
    if is_llama4:
        block.forward = partial(_run_llama4_block, block)
    else:
        experts.forward = partial(_run_experts, experts)


class GroupedExperts(nn.Module):
    """One rank's experts of one layer."""

    def __init__(
        self, local: range, sharder: Sharder, up: Callable[[int], Projection], down: Callable[[int], Projection]
    ) -> None:
        super().__init__()
        self.up = sharder.backend.matrix_group(len(local), up)
        self.down = sharder.backend.matrix_group(len(local), down)
        self.local = local
        self._route, self._combine = routing.route, routing.combine
        if sharder.backend.has_triton:
            from quartet_server.kernels.cuda.routing import combine, route  # here, because it imports Triton

            self._route, self._combine = route, combine
        self._tp_group = sharder.tp_group

    def forward(
        self,
        hidden: Tensor,
        choices: Tensor,
        weights: Tensor,
        activate: Callable[[Tensor], Tensor],
        *,
        finish: Callable[[Tensor, Tensor], Tensor] | None = None,
        weighs_inputs: bool = False,
    ) -> Tensor:
        """Sums, for each row of `hidden`, the weighted results of the experts that it has chosen.

        `choices` and `weights` are [rows, experts of a row]. `finish` takes the results, and the expert of each.
        """
        routed = self._route(hidden, choices, self.local)
        inputs = routed.inputs
        if weighs_inputs:
            inputs = inputs * _as_routed(weights, routed)[:, None]
            weights = torch.ones_like(weights)
        results = self.down(activate(self.up(inputs, routed.ends)), routed.ends)
        if finish:
            results = finish(results, _as_routed(choices, routed).clamp(self.local.start, self.local.stop - 1))
        return self._tp_group.sum(self._combine(results, routed, weights).to(hidden.dtype))


def _as_routed(by_choice: Tensor, routed: routing.Routed) -> Tensor:
    return by_choice.new_empty(by_choice.numel()).index_copy_(0, routed.places.flatten(), by_choice.flatten())


def _run_experts(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    finish = experts._apply_post_expert_norm if experts.has_post_expert_norm else None
    output: Tensor = experts.grouped(hidden, choices, weights, activate, finish=finish)
    return output


def _run_llama4_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    def activate(gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        activated: Tensor = block.experts.act_fn(gate) * up
        return activated

    rows = hidden.flatten(0, -2)
    scores, logits = block.router(rows)
    weights, choices = scores.topk(block.top_k)
    routed = block.experts.grouped(rows, choices, weights, activate, weighs_inputs=True)
    return block.shared_expert(rows) + routed, logits
