"""The generic decoder, and its description as a model's part."""

import inspect
import threading
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.kernels.batch import FixedBatch
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.configs import context_of, short_context_of
from quartet_server.models.family import DecoderPart
from quartet_server.models.generic import probe
from quartet_server.models.generic.assembly import Assembly
from quartet_server.models.generic.fusion.install import fuse
from quartet_server.models.generic.paged import GraphPass, PagedPass, run_model
from quartet_server.models.generic.recurrent import run_by_sequence
from quartet_server.models.generic.skeleton import build_skeleton, language_model_of, remove_modules, towers_of
from quartet_server.models.generic.sparse import index_by_sequence
from quartet_server.models.generic.stored import StoredTensors
from quartet_server.models.long_rope import rotate_by_length
from quartet_server.models.lora import layer_name
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.weights import Weights

MOST_TRACES = 64
_traces: dict[tuple[str, int], probe.Trace] = {}
"""The latest traces, by config and ranks. A model is described when it is judged, inspected and loaded."""
_tracing = threading.RLock()


def trace_of(config: Any, ranks: int) -> probe.Trace:
    key = (config.to_json_string(), ranks)
    with _tracing:
        if key not in _traces:
            whole = None if ranks == 1 else trace_of(config, 1)
            _traces[key] = probe.trace_sharded(config, whole, ranks) if whole else probe.trace_whole(config)
            if len(_traces) > MOST_TRACES:
                del _traces[next(iter(_traces))]
        return _traces[key]


def generic_part(checkpoint: Checkpoint) -> DecoderPart:
    """Describes a checkpoint's decoder for the generic path, or says why it cannot be served."""
    config = checkpoint.config
    text_config = config.get_text_config()
    trace = trace_of(config, 1)
    prefixes, notes = _tensors_used(checkpoint) if checkpoint.knows_names else (("",), [])
    return DecoderPart(
        prefixes=prefixes,
        tensor_parallel_sizes=_tensor_parallel_sizes(text_config, trace),
        load=GenericDecoder,
        width=text_config.hidden_size,
        held=lambda ranks: trace_of(config, ranks).held,
        notes=notes,
        cache_shape=lambda ranks: trace_of(config, ranks).cache_shape,
        context=context_of(text_config),
        vocabulary=text_config.vocab_size,
        adaptable={layer_name(name): shape for name, shape in trace.layout.adaptable.items()},
    )


def _tensors_used(checkpoint: Checkpoint) -> tuple[tuple[str, ...], list[str]]:
    """Returns the prefixes of the tensors that the decoder is made from, and a note on any that the model ignores."""
    model = build_skeleton(checkpoint.config)
    tensors = StoredTensors(checkpoint, model)
    remove_modules(model, towers_of(model))
    prefixes = tensors.prefixes_of(model.state_dict())
    unexpected = tensors.unexpected_names()
    if not unexpected:
        return prefixes, []
    note = f"The model has no place for {len(unexpected)} of the checkpoint's tensors, such as {unexpected[0]}."
    return prefixes, [f"{note} They are ignored, as transformers ignores them."]


def _tensor_parallel_sizes(config: Any, trace: probe.Trace) -> list[int]:
    if not (trace.seen and (config.base_model_tp_plan or trace.fewest_experts)):
        return [1]
    heads = {(seen.query_heads, seen.shape.heads) for seen in trace.seen if seen.query_heads}
    sizes = set.intersection(*(set(tensor_parallel_sizes(*counts)) for counts in heads))
    return sorted(size for size in sizes if size <= (trace.fewest_experts or size))


def _deepstack_features(config: Any, language_model: Any) -> int:
    """Counts the further features that come with each row of an image, and are added to the first layers' outputs."""
    if "deepstack_visual_embeds" not in inspect.signature(language_model.forward).parameters:
        return 0
    return len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))


def _deepstack_layers(config: Any, language_model: Any) -> list[int]:
    """Returns the layers that are given further features, if the model names them, as Granite 4 Vision does."""
    if "deepstack_features" not in inspect.signature(language_model.forward).parameters:
        return []
    return sorted({*(layer for _, layer in config.deepstack_layer_map), *config.spatial_target_layers})


def _tokens_for_media_experts(config: Any, language_model: Any) -> list[int]:
    """Returns the tokens that go to experts of their own, as those of images and videos do in ERNIE 4.5 VL."""
    if "moe_mm_token_type_ids" not in inspect.signature(language_model.forward).parameters:
        return []
    return [getattr(config, f"{kind}{edge}_token_id") for kind in ("image", "video") for edge in ("", "_start", "_end")]


class GenericDecoder(Decoder):
    """This rank's shard of any of transformers' causal language models."""

    def __init__(self, weights: Weights) -> None:
        config = weights.checkpoint.config
        trace = trace_of(config, weights.tp_group.size)
        model = build_skeleton(config)
        tensors = StoredTensors(weights.checkpoint, model)
        remove_modules(model, towers_of(model))
        self.vocabulary, self._width = model.get_input_embeddings().weight.shape
        self._language_model = model.get_submodule(language_model_of(model) or "")
        self._deepstack_layers = _deepstack_layers(config, self._language_model)
        deepstack = len(self._deepstack_layers) or _deepstack_features(config, self._language_model)
        self.media_width = self._width * (1 + deepstack)
        self._media_expert_tokens = _tokens_for_media_experts(config, self._language_model)
        Assembly(model, tensors, weights.sharder, trace.layout).run()
        for name, mixer in trace.mixers.items():
            run_by_sequence(model.get_submodule(name), mixer, weights.backend.dtype)
        for name, indexer in trace.indexers.items():
            index_by_sequence(model.get_submodule(name), indexer)
        self.backend = weights.backend
        self.cache_shape = trace.cache_shape
        self.context = context_of(config.get_text_config())
        self.short_context = short_context_of(config.get_text_config())
        self.replayable = True
        self.weight_bytes = tensor_bytes(model)
        self.fused: Counter[str] = Counter()
        """How many modules of each kind run as native blocks, or have a Triton kernel."""
        if isinstance(self.backend, NativeBackend):
            self.fused = fuse(model, trace, self.backend.kernels, weights.tp_group, self.context)
        elif self.backend.has_triton:
            from quartet_server.models.generic.fusion.on_gpu import fuse_on_gpu  # here, because it imports Triton

            self.fused = fuse_on_gpu(model, self.backend.dtype)
        self._model = model
        self._calls = trace.calls
        self._tp_group = weights.tp_group
        self._long_ropes = [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]

    def forward(self, step: Step, cache: KvCache) -> Tensor:
        with ExitStack() as hooks:
            for rotary in self._long_ropes:
                hooks.enter_context(rotary.register_forward_hook(partial(self._rotate, step)))
            if step.media is not None:
                insert = partial(self._insert_media, *step.media)
                hooks.enter_context(self._language_model.register_forward_pre_hook(insert, with_kwargs=True))
            if step.media is not None and self._deepstack_layers:
                hooks.enter_context(self._language_model.register_forward_pre_hook(self._name_layers, with_kwargs=True))
            if self._media_expert_tokens:
                route = partial(self._route_media, step.ids)
                hooks.enter_context(self._language_model.register_forward_pre_hook(route, with_kwargs=True))
            pass_type = GraphPass if isinstance(step.batch, FixedBatch) else PagedPass
            paged_pass = pass_type(step, cache, self._calls, self._tp_group)
            return run_model(self._model, step.ids, step.positions, step.keep, paged_pass)

    def _insert_media(self, rows: Tensor, embeddings: Tensor, _: Any, __: object, given: dict[str, Any]) -> None:
        """Puts an encoder's embeddings into what the model gives its language model."""
        hidden = given["inputs_embeds"]
        # A step lists its images' rows before its recordings', and transformers adds deepstack features in row order.
        rows, order = rows.sort()
        hidden[0, rows], *deepstack = embeddings[order].split(self._width, dim=1)
        if deepstack:
            given["visual_pos_masks"] = torch.zeros_like(hidden[..., 0], dtype=torch.bool).index_fill_(1, rows, True)
            given["deepstack_visual_embeds"] = deepstack

    def _name_layers(self, _: Any, __: object, given: dict[str, Any]) -> None:
        """Hands the inserted deepstack features over by their layers."""
        given["vision_mask"] = given.pop("visual_pos_masks")[..., None]
        features = given.pop("deepstack_visual_embeds")
        given["deepstack_features"] = dict(zip(self._deepstack_layers, features, strict=True))

    def _route_media(self, ids: Tensor, _: Any, __: object, given: dict[str, Any]) -> None:
        given["moe_mm_token_type_ids"] = torch.stack([ids == token for token in self._media_expert_tokens]).any(0)[None]

    def _rotate(self, step: Step, rotary: Any, arguments: tuple[Tensor, ...], _: object) -> tuple[Tensor, ...]:
        return rotate_by_length(rotary.forward, arguments[0], step, self.short_context)
