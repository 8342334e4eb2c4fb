"""Runs a model on stand-ins for its weights, to learn what it keeps of a sequence, and whether it can be served."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quartet_server.distributed.group import TensorParallelGroup, kv_heads_per_rank
from quartet_server.engine.kvcache.spec import CacheShape, KvKind
from quartet_server.kernels.batch import Span
from quartet_server.models.configs import context_of
from quartet_server.models.errors import LoadError
from quartet_server.models.family import HeldTensor
from quartet_server.models.generic import stand_ins
from quartet_server.models.generic.assembly import Assembly, Layout
from quartet_server.models.generic.paged import AttentionCall
from quartet_server.models.generic.probe_passes import FirstPass, ProbePass, SeenAttention
from quartet_server.models.generic.recurrent import Mixer, run_by_sequence
from quartet_server.models.generic.skeleton import build_skeleton, remove_modules, towers_of
from quartet_server.models.generic.sparse import Indexer, index_by_sequence
from quartet_server.models.generic.tp_plan import Cut, block_of, gathering, plan_cuts
from quartet_server.models.sharding import Sharder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trace:
    """What is known of a model on some number of ranks."""

    layout: Layout
    seen: Sequence[SeenAttention]
    mixers: dict[str, Mixer]
    indexers: dict[str, Indexer]
    held: Sequence[HeldTensor]
    """The first rank's weights."""
    fewest_experts: int | None
    cache_shape: CacheShape = field(default_factory=lambda: CacheShape(()))
    calls: Sequence[AttentionCall] = ()


def trace_whole(config: Any) -> Trace:
    """Traces a model on one rank. Raises a `LoadError` if it cannot be served."""
    try:
        trace = _trace(_text_skeleton(config), Layout(), ranks=1)
        if trace.layout.unpacked:  # those layers are held differently
            trace = _trace(_text_skeleton(config), trace.layout, ranks=1)
    except (LoadError, ImportError):
        raise
    except Exception as error:
        log.info("The model does not run on a paged cache.", exc_info=True)
        raise LoadError(
            f'The family "{config.model_type}" is not supported with this config.json: it needs a kind of attention or '
            "cache that Quartet lacks, or its sizes do not fit together."
        ) from error
    return _with_cache(trace, trace, config, ranks=1)


def trace_sharded(config: Any, whole: Trace, ranks: int) -> Trace:
    """Traces a model that `trace_whole` has accepted. What cannot be cut as the plan says is gathered instead."""
    kv_heads = {seen.module: seen.shape.heads for seen in whole.seen if seen.query_heads}
    model = _text_skeleton(config)
    planned = replace(whole.layout, cuts=plan_cuts(model, kv_heads), kv_heads=kv_heads)
    mixing = _blocks_that_mix_shards(model, planned, ranks)
    for gathered_blocks in (mixing, {*mixing, *kv_heads, *whole.mixers}):
        layout = replace(planned, cuts=gathering(planned.cuts, gathered_blocks))
        try:
            return _with_cache(_trace(_text_skeleton(config), layout, ranks), whole, config, ranks)
        except Exception:
            log.info("The model does not run on %d ranks by transformers' plan.", ranks, exc_info=True)
    layout = replace(planned, cuts=dict.fromkeys(planned.cuts, Cut.GATHERED))
    return _with_cache(_trace(_text_skeleton(config), layout, ranks), whole, config, ranks)


@torch.inference_mode()
def _blocks_that_mix_shards(model: Any, layout: Layout, ranks: int) -> set[str]:
    """Finds the blocks that the plan cuts wrongly, in which one rank's values depend on another's.

    The model is run whole, with NaN in place of all that the first rank would not compute.
    """
    first_rank = stand_ins.StandInGroup(ranks)
    mixing = set()

    def spoil(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        own = first_rank.cut(output.shape[-1])
        if layout.cuts[name] is Cut.KV_HEADS:
            heads = layout.kv_heads[block_of(name)]
            own = first_rank.kv_cut(heads, output.shape[-1] // heads)
        output[..., own.stop :] = torch.nan

    def check(name: str, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        (inputs,) = arguments
        if inputs[..., first_rank.cut(inputs.shape[-1])].isnan().any():
            mixing.add(block_of(name))
        return inputs.nan_to_num(stand_ins.NUMBER)

    alone = stand_ins.StandInGroup(1)
    _assemble(model, Layout(unpacked=layout.unpacked), alone)
    for name, cut in layout.cuts.items():
        if cut is Cut.INPUTS:
            model.get_submodule(name).register_forward_pre_hook(partial(check, name))
        elif cut is not Cut.GATHERED:
            model.get_submodule(name).register_forward_hook(partial(spoil, name))
    FirstPass(model, alone).run()
    return mixing


def _assemble(model: Any, layout: Layout, tp_group: TensorParallelGroup) -> None:
    Assembly(model, stand_ins.StandInTensors(model), Sharder(stand_ins.StandInBackend(), tp_group), layout).run()


def _text_skeleton(config: Any) -> Any:
    model = build_skeleton(config)
    remove_modules(model, towers_of(model))
    return model


@torch.inference_mode()
def _trace(model: Any, layout: Layout, ranks: int) -> Trace:
    tp_group = stand_ins.StandInGroup(ranks)
    _assemble(model, layout, tp_group)
    first_pass = FirstPass(model, tp_group)
    first_pass.run()
    mixers = first_pass.mixers()
    if first_pass.updates > len(first_pass.seen) or not (first_pass.seen or mixers):
        raise LoadError(f"{type(model).__name__} is not supported: it computes its attention in a way of its own.")
    for name, mixer in mixers.items():
        run_by_sequence(model.get_submodule(name), mixer, torch.float32)
    for name, indexer in first_pass.indexers.items():
        index_by_sequence(model.get_submodule(name), indexer)
    mixers = _check_batching(model, tp_group, mixers, len(first_pass.seen))

    modules = dict(model.named_modules(remove_duplicate=False))
    read_directly = {name for name, module in modules.items() if _weight_was_used(module)}
    adaptable = layout.adaptable if ranks > 1 else _adaptable_layers(model, first_pass)
    groups = [module for module in modules.values() if isinstance(module, stand_ins.StandInMatrices)]
    return Trace(
        layout=replace(layout, unpacked={*layout.unpacked, *read_directly}, adaptable=adaptable),
        seen=first_pass.seen,
        mixers=mixers,
        indexers=first_pass.indexers,
        held=_held_tensors(model),
        fewest_experts=min((group.count for group in groups), default=None),
    )


def _adaptable_layers(model: Any, first_pass: FirstPass) -> dict[str, tuple[int, int]]:
    """Returns the matrices that are one layer's alone, and whose rows are the step's, so that each has its sequence."""
    modules = list(model.named_modules(remove_duplicate=False))
    matrices = [
        (name, module)
        for name, module in modules
        if isinstance(module, stand_ins.StandInMatrix) and not name.endswith(".table")
    ]
    uses = Counter(module for _, module in matrices)
    head = model.get_output_embeddings()
    in_indexers = tuple(f"{name}." for name in first_pass.indexers)
    return {
        name: (module.outputs, module.inputs)
        for name, module in matrices
        if uses[module] == 1 and not name.startswith(in_indexers)
        if module is head or first_pass.was_given_the_rows.get(module)
    }


def _weight_was_used(module: nn.Module) -> bool:
    return any(getattr(module.__dict__.get(name), "was_used", False) for name in ("weight", "bias"))


def _held_tensors(model: nn.Module) -> list[HeldTensor]:
    held = [HeldTensor(name, tensor.numel(), False) for name, tensor in model.named_parameters()]
    # A buffer of booleans, such as GPTBigCode's mask of the whole context, is counted as so many bytes of float32.
    held += [HeldTensor(name, tensor.nbytes // torch.float32.itemsize, False) for name, tensor in model.named_buffers()]
    for module in model.modules():
        if isinstance(module, stand_ins.StandInMatrix):
            held.append(HeldTensor(module.names[0], module.outputs * module.inputs, True))
        elif isinstance(module, stand_ins.StandInMatrices):
            matrix = module.matrix
            held.append(HeldTensor(matrix.names[0], module.count * matrix.outputs * matrix.inputs, True))
    return held


def _check_batching(
    model: Any, tp_group: TensorParallelGroup, mixers: dict[str, Mixer], calls: int
) -> dict[str, Mixer]:
    """Checks that no sequence's rows reach another's. Returns the mixers, with how each goes on from its state."""
    going_on = Span((), rows=2, length=4)
    model_pass = ProbePass(model, tp_group, [going_on, going_on, going_on, Span((), rows=1, length=4)])
    tensors = [tensor for mixer in mixers.values() for tensor in mixer.tensors]
    model_pass.recurrent_starts = {tensor.start for tensor in tensors if not tensor.is_convolution}
    logits = model_pass.run(spoilt_sequence=1)
    if model_pass.calls != calls or not logits[[0, 2, 3]].isfinite().all():
        raise LoadError(f"{type(model).__name__} is not supported: it cannot keep the sequences of a batch apart.")

    def ignores_state(mixer: Mixer) -> bool:
        starts = [tensor.start for tensor in mixer.tensors if not tensor.is_convolution]
        return any(model_pass.state_sums[0, start] == model_pass.state_sums[2, start] for start in starts)

    return {name: replace(mixer, token_by_token=ignores_state(mixer)) for name, mixer in mixers.items()}


def _with_cache(trace: Trace, whole: Trace, config: Any, ranks: int) -> Trace:
    """Sorts the layers into kinds, and adds those to the trace."""
    context = context_of(config.get_text_config())
    reach = [0] * len(whole.seen)
    for seen in whole.seen:  # a layer's KV is kept for whichever of its users sees furthest
        reach[seen.owner] = max(reach[seen.owner], seen.window or context)
    layers_by_kind: dict[KvKind, int] = {}
    calls: list[AttentionCall] = []
    for index, (seen, on_rank) in enumerate(zip(whole.seen, trace.seen, strict=True)):
        if seen.owner != index:
            calls.append(calls[seen.owner]._replace(writes=False))
            continue
        rank_shape = replace(seen.shape, heads=kv_heads_per_rank(seen.shape.heads, ranks))
        sharded = ranks == 1 or on_rank.query_heads * ranks == seen.query_heads
        if on_rank.shape != (rank_shape if sharded else seen.shape):
            raise ValueError(f"A rank has {on_rank.shape} of {seen.shape}.")
        # All pods must find the same kinds, whatever their ranks. So a kind's layers are all cut, or none is.
        kind = KvKind(seen.shape, reach[index] if reach[index] < context else None, sharded)
        if replace(kind, sharded=not sharded) in layers_by_kind:
            raise ValueError("Only some layers of a kind are cut.")
        layer = layers_by_kind.setdefault(kind, 0)
        layers_by_kind[kind] += 1
        calls.append(AttentionCall(list(layers_by_kind).index(kind), layer))
    kinds = tuple(replace(kind, shape=replace(kind.shape, layers=count)) for kind, count in layers_by_kind.items())
    if trace.mixers != whole.mixers:
        raise ValueError("A rank has only a part of the recurrent state.")
    state_size = sum(tensor.size for mixer in trace.mixers.values() for tensor in mixer.tensors)
    takes_images = getattr(config, "vision_config", None) is not None
    return replace(trace, cache_shape=CacheShape(kinds, state_size, takes_images), calls=calls)
