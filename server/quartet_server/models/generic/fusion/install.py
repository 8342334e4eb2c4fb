"""Finds the modules that native blocks can stand for, and replaces their forwards."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels.backend import Norm
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.blocks import Residual, RmsNorm
from quartet_server.kernels.cpu.experts import Experts
from quartet_server.models.generic.fusion.attention import recognise_attention
from quartet_server.models.generic.fusion.experts import recognise_experts, recognise_sparse_block
from quartet_server.models.generic.fusion.feed_forward import recognise_feed_forward
from quartet_server.models.generic.fusion.layers import Sublayer, recognise_layer
from quartet_server.models.generic.fusion.mixers import recognise_mixer
from quartet_server.models.generic.fusion.norms import recognise_norm
from quartet_server.models.generic.fusion.parts import Block
from quartet_server.models.generic.fusion.recording import ROWS, Call, Key, Recording
from quartet_server.models.generic.paged import ModelPass
from quartet_server.models.generic.probe import Trace

log = logging.getLogger(__name__)

_FURTHEST_POSITION = 1 << 24


@torch.inference_mode()
def fuse(model: nn.Module, trace: Trace, kernels: Kernels, tp_group: TensorParallelGroup, context: int) -> Counter[str]:
    """Returns how many modules of each kind were replaced."""
    # An indexer reads all of a sequence's tokens. The attention that it serves is not replaced in any case.
    length = 2 * ROWS if trace.indexers else max(2 * ROWS, min(context, _FURTHEST_POSITION))
    try:
        root = Recording(tp_group, length).run(model)
    except Exception:
        log.warning("The model's modules could not be recorded, so they run on the slower torch path.", exc_info=True)
        return Counter()
    fusion = _Fusion(model, trace, kernels, tp_group)
    calls = list(root.descendants())
    times_called = Counter(call.module for call in calls)
    for call in reversed(calls):  # which puts each call after those inside it
        if times_called[call.module] == 1:
            try:
                fusion.visit(call)
            except Exception:
                log.info("%s was not recognised.", type(call.module).__name__, exc_info=True)
    for module, forward in fusion.forwards.items():
        module.forward = forward
    return fusion.counts


class _Fusion:
    """What has been recognised so far."""

    def __init__(self, model: nn.Module, trace: Trace, kernels: Kernels, tp_group: TensorParallelGroup) -> None:
        self._kernels = kernels
        self._tp_group = tp_group
        self._mixers = {model.get_submodule(name): mixer for name, mixer in trace.mixers.items()}
        self._shares_kv = not all(call.writes for call in trace.calls)  # which the layers pass on as torch's tensors
        self._norms: dict[Call, Norm] = {}
        self._experts: dict[Call, Experts] = {}
        self._blocks: dict[Call, list[Block]] = {}
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.counts: Counter[str] = Counter()

    def visit(self, call: Call) -> None:
        kernels = self._kernels
        if not call.input.numel() or not call.result.numel():
            return
        if norm := recognise_norm(kernels, call):
            self._norms[call] = norm
            self._replace(call.module, "norm", RmsNorm(kernels, norm))
        elif experts := recognise_experts(kernels, call):
            self._experts[call] = experts
            self._replace(call.children[0].module, "experts", partial(_run_experts, experts, self._tp_group))
        elif call.input.shape == call.result.shape:
            self._visit_block(call)

    def _visit_block(self, call: Call) -> None:
        kind, blocks = self._recognise_blocks(call)
        if blocks:
            self._blocks[call] = blocks
            sublayers = [Sublayer(Residual(self._kernels, call.input.shape[1]), blocks)]
        else:
            kind = "layer"
            sublayers = recognise_layer(self._kernels, call, self._norms, self._blocks) or []
        forward = _FusedForward.of(call, sublayers, self._tp_group, is_layer=not blocks)
        if forward:
            self._replace(call.module, kind, forward)

    def _recognise_blocks(self, call: Call) -> tuple[str, list[Block] | None]:
        kernels = self._kernels
        if any(child in self._experts for child in call.children):
            return "sparse block", recognise_sparse_block(kernels, call, self._experts, self._tp_group.size)
        if call.module in self._mixers:
            kind, block = "mixer", recognise_mixer(kernels, call, self._mixers[call.module])
        elif call.attended:
            kind, block = "attention", None if self._shares_kv else recognise_attention(kernels, call, self._norms)
        else:
            kind, block = "feed-forward", recognise_feed_forward(kernels, call)
        return kind, [block] if block else None

    def _replace(self, module: nn.Module, kind: str, forward: Callable[..., Any]) -> None:
        self.forwards[module] = forward
        self.counts[kind] += 1


def _run_experts(
    experts: Experts,
    tp_group: TensorParallelGroup,
    hidden: Tensor,
    choices: Tensor,
    weights: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    return tp_group.sum(experts(hidden, choices, weights))


class _FusedForward:
    """Runs a module's sublayers. A layer adds their results to its rows, and a block gives just the result."""

    def __init__(
        self,
        call: Call,
        sublayers: list[Sublayer],
        keys: tuple[Key | None, ...],
        tp_group: TensorParallelGroup,
        is_layer: bool,
    ) -> None:
        self._original = call.module.forward
        self._sublayers = sublayers
        self._keys = keys
        self._tp_group = tp_group
        self._is_layer = is_layer
        self._other_outputs = call.output[1:] if isinstance(call.output, tuple) else None

    @classmethod
    def of(
        cls, call: Call, sublayers: list[Sublayer], tp_group: TensorParallelGroup, *, is_layer: bool
    ) -> "_FusedForward | None":
        """Returns None if the module is not given all that its blocks need, or if it returns more than they do."""
        blocks = [block for sublayer in sublayers for block in sublayer.blocks]
        tables = {id(block.rotary) for block in blocks if block.rotary}
        needs_pass = any(block.needs_pass for block in blocks)
        pass_key = _key_of(call.arguments, lambda value: needs_pass and isinstance(value, ModelPass))
        rotary_key = _key_of(call.arguments, lambda value: {id(value)} == tables)
        result, *others = call.output if isinstance(call.output, tuple) else (call.output,)
        if not blocks or (needs_pass and pass_key is None) or (tables and rotary_key is None):
            return None
        if any(other is not None for other in others) or result.shape != call.arguments[call.input_key or 0].shape:
            return None
        return cls(call, sublayers, (call.input_key, pass_key, rotary_key), tp_group, is_layer)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        hidden, paged_pass, rotary = (
            None if key is None else positional[key] if isinstance(key, int) else named[key] for key in self._keys
        )
        assert hidden is not None
        if paged_pass is not None and paged_pass.attends_both_ways:
            return self._original(*positional, **named)
        if rotary:
            rotary = (rotary[0].contiguous(), rotary[1].contiguous())
        hidden = hidden.contiguous()
        for residual, blocks in self._sublayers:
            output = hidden.clone() if self._is_layer else torch.zeros_like(hidden)
            for block in blocks:
                target = torch.zeros_like(hidden) if block.is_shard else output
                block.run(residual, hidden, target, paged_pass, rotary)
                if block.is_shard:
                    output += self._tp_group.sum(target)
            hidden = output
        return hidden if self._other_outputs is None else (hidden, *self._other_outputs)


def _key_of(arguments: Mapping[Key, Any], is_wanted: Callable[[Any], bool]) -> Key | None:
    return next((key for key, value in arguments.items() if is_wanted(value)), None)
