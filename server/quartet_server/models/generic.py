"""The generic decoder: transformers' own model, with all sequences packed into one, on our paged attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from quartet_server.engine.decoder import Decoder, Step
from quartet_server.kernels.backend import Attention, KvPool, KvShape, tensor_bytes
from quartet_server.kernels.batch import Batch
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.configs import context_of, kv_shape_of
from quartet_server.models.family import DecoderPart
from quartet_server.models.sharding import MatrixFactory, Sharder, tensor_parallel_sizes
from quartet_server.models.weights import Weights, use_backend_matrices

PAGED_ATTENTION = "quartet_paged"
"""The name under which transformers finds `_paged_attention`."""


@dataclass
class PagedPass:
    """The KV pool and the batch of one forward pass. transformers hands it to each attention layer as `quartet_pass`.

    Layers are numbered in the order that they call `attend`.
    """

    pool: KvPool
    batch: Batch
    next_layer: int = 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        """Stores a layer's KV, and attends to it. Every tensor is [rows, heads, head size]."""
        layer = self.next_layer
        self.next_layer += 1
        self.pool.write(layer, self.batch, keys, values)
        return self.pool.attend(layer, self.batch, queries, attention)


@dataclass
class KvShapeRecorder:
    """Stands in for a `PagedPass` to learn the KV's shape from the model itself, since configs name it in many ways."""

    shapes: list[tuple[int, ...]] = field(default_factory=list)
    """The (heads, head size) of each layer's keys, and then of its values."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        self.shapes += [tuple(keys.shape[1:]), tuple(values.shape[1:])]
        return queries.new_zeros(*queries.shape[:2], values.shape[2])


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface: [1, heads, rows, head size] in, [1, rows, heads, head size] out."""
    unsupported = (attention_mask, options.get("s_aux"), options.get("position_bias"))  # `s_aux` is attention sinks
    if "quartet_pass" not in options or any(argument is not None for argument in unsupported):
        raise LoadError(f"{type(module).__name__} needs a kind of attention that is not supported.")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    attention = Attention(scale, window=options.get("sliding_window"), softcap=options.get("softcap"))
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return options["quartet_pass"].attend(queries, keys, values, attention)[None], None


transformers.AttentionInterface.register(PAGED_ATTENTION, _paged_attention)


def generic_part(checkpoint: Checkpoint) -> DecoderPart:
    """Describes a checkpoint's decoder for the generic path, or refuses one that cannot use paged attention."""
    config = checkpoint.config.get_text_config()
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)]
    other_layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if not model_class._supports_attention_backend or other_layer_types:
        raise LoadError(f"{model_class.__name__} cannot run on paged attention.")
    sizes = [1]
    if _has_plain_tp_plan(config):
        sizes = tensor_parallel_sizes(config.num_attention_heads, kv_shape_of(config).heads)
    return DecoderPart(
        prefixes=("",),
        tensor_parallel_sizes=sizes,
        load=GenericDecoder,
        width=config.hidden_size,
        whole_first=True,
        shape=kv_shape_of(config),
        context=context_of(config),
        vocabulary=config.vocab_size,
    )


def _has_plain_tp_plan(config: Any) -> bool:
    """Tells whether transformers' tensor-parallel plan splits the layers by columns and rows, and in no other way."""
    styles = {style for name, style in (config.base_model_tp_plan or {}).items() if name.startswith("layers.")}
    return {style for style in styles if not style.startswith("replicated")} == {"colwise", "rowwise"}


def _tp_plan_factories(model: Any, config: Any, sharder: Sharder) -> Iterator[tuple[str, MatrixFactory]]:
    """Yields the name of each linear layer that transformers' plan splits, and how to make this rank's shard of it."""
    if sharder.tp_group.size == 1:
        return
    kv_heads = kv_shape_of(config).heads
    plan = config.base_model_tp_plan
    for name, module in model.named_modules():
        style = next((plan[pattern] for pattern in plan if fnmatch(name, f"*.{pattern}")), None)
        if module is model.get_output_embeddings():
            yield name, sharder.vocab_parallel
        elif style == "rowwise":
            yield name, sharder.row_parallel
        elif style == "colwise" and name.endswith(("k_proj", "v_proj")):
            yield name, partial(sharder.kv_parallel, kv_heads)
        elif style == "colwise":
            yield name, sharder.column_parallel


def load_pretrained(auto_class: Any, weights: Weights) -> Any:
    """Loads the whole model as transformers does, on the CPU, with paged attention."""
    model, loading_info = auto_class.from_pretrained(
        weights.checkpoint.folder,
        dtype=weights.backend.dtype,
        attn_implementation=PAGED_ATTENTION,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if loading_info["missing_keys"]:
        raise LoadError(f"The checkpoint has no tensor {min(loading_info['missing_keys'])}.")
    return model.eval().requires_grad_(False)


class GenericDecoder(Decoder):
    """Any of transformers' causal language models, with the backend's matrices in place of its linear layers."""

    def __init__(self, weights: Weights) -> None:
        config = weights.checkpoint.config.get_text_config()
        self.backend = weights.backend
        self.context = context_of(config)
        model = load_pretrained(transformers.AutoModelForCausalLM, weights)
        for unused in ("vision_tower", "multi_modal_projector"):  # Gemma 3 is served for text alone
            if hasattr(model.base_model, unused):
                delattr(model.base_model, unused)
        self.vocabulary, self.media_width = model.get_input_embeddings().weight.shape
        self._model = model
        self.kv_shape = self._measure_kv_shape(config.num_hidden_layers)  # before sharding, so the whole model's
        use_backend_matrices(model, self.backend, dict(_tp_plan_factories(model, config, weights.sharder)))
        self.weight_bytes = tensor_bytes(model.to(self.backend.device))

    def forward(self, step: Step, pool: KvPool) -> Tensor:
        return self._run(step.ids, step.positions, step.keep, PagedPass(pool, step.batch))

    def _measure_kv_shape(self, layers: int) -> KvShape:
        """Runs one token through the model, and sees what each layer would store."""
        recorder = KvShapeRecorder()
        zero = torch.zeros(1, dtype=torch.int64)
        self._run(ids=zero, positions=zero, keep=zero, paged_pass=recorder)
        if len(set(recorder.shapes)) != 1 or len(recorder.shapes) != 2 * layers:
            name = type(self._model).__name__
            raise LoadError(f"{name} is not supported: its layers do not all keep KV of one shape.")
        return KvShape(layers, *recorder.shapes[0])

    def _run(self, ids: Tensor, positions: Tensor, keep: Tensor, paged_pass: PagedPass | KvShapeRecorder) -> Tensor:
        """Returns the logits of the rows in `keep`, as [kept rows, vocabulary]."""
        output = self._model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=keep,
            quartet_pass=paged_pass,
        )
        logits: Tensor = output.logits[0]
        return logits
