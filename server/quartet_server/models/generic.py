"""The generic path: transformers' own decoder, with its requests packed in one row and our paged attention."""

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
from quartet_server.models.family import DecoderPart
from quartet_server.models.llama import context_of, kv_shape_of
from quartet_server.models.sharding import Maker, Sharder, working_sizes
from quartet_server.models.weights import Weights, use_backend_matrices

PAGED_ATTENTION = "quartet_paged"


@dataclass
class PagedPass:
    """Travels down to each attention layer as a keyword. Layers are numbered in the order that they call."""

    pool: KvPool
    batch: Batch
    layer: int = 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        layer, self.layer = self.layer, self.layer + 1
        self.pool.write(layer, self.batch, keys, values)
        return self.pool.attend(layer, self.batch, queries, attention)


@dataclass
class _Probe:
    """Finds the shape of the KV from the model itself, since configs name it in many ways."""

    shapes: list[tuple[int, ...]] = field(default_factory=list)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        self.shapes += [tuple(keys.shape[1:]), tuple(values.shape[1:])]
        return queries.new_zeros(*queries.shape[:2], values.shape[2])


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    extras = (attention_mask, options.get("s_aux"), options.get("position_bias"))
    if "quartet_pass" not in options or any(extra is not None for extra in extras):
        raise LoadError(f"{type(module).__name__} needs a kind of attention that is not supported.")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    attention = Attention(scale, window=options.get("sliding_window"), softcap=options.get("softcap"))
    rows = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return options["quartet_pass"].attend(*rows, attention)[None], None


transformers.AttentionInterface.register(PAGED_ATTENTION, _paged_attention)


def generic_part(checkpoint: Checkpoint) -> DecoderPart:
    """It can be cut where transformers' own plan for it has only plain columns and rows."""
    config, sizes = checkpoint.config.get_text_config(), [1]
    family = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)]
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if not family._supports_attention_backend or kinds:
        raise LoadError(f"{family.__name__} cannot run on paged attention.")
    styles = {style for name, style in (config.base_model_tp_plan or {}).items() if name.startswith("layers.")}
    if {style for style in styles if not style.startswith("replicated")} == {"colwise", "rowwise"}:
        sizes = working_sizes(config.num_attention_heads, kv_shape_of(config).heads)
    return DecoderPart(
        ("",),
        sizes,
        GenericDecoder,
        config.hidden_size,
        whole_first=True,
        shape=kv_shape_of(config),
        context=context_of(config),
        vocabulary=config.vocab_size,
    )


def _makers(model: Any, config: Any, sharder: Sharder) -> Iterator[tuple[str, Maker]]:
    kv_heads = kv_shape_of(config).heads
    for name, module in model.named_modules() if sharder.tp_group.size > 1 else ():
        style = next((it for pattern, it in config.base_model_tp_plan.items() if fnmatch(name, f"*.{pattern}")), None)
        if module is model.get_output_embeddings():
            yield name, sharder.by_vocabulary
        elif style == "rowwise":
            yield name, sharder.by_inputs
        elif style == "colwise":
            shared = name.endswith(("k_proj", "v_proj"))
            yield name, partial(sharder.by_kv_heads, kv_heads) if shared else sharder.by_outputs


def pretrained(auto: Any, weights: Weights) -> Any:
    """The whole model as transformers loads it, on the CPU, with paged attention."""
    model, loading = auto.from_pretrained(
        weights.checkpoint.folder,
        dtype=weights.backend.dtype,
        attn_implementation=PAGED_ATTENTION,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(loading["missing_keys"]):
        raise LoadError(f"The checkpoint has no tensor {missing[0]}.")
    return model.eval().requires_grad_(False)


class GenericDecoder(Decoder):
    def __init__(self, weights: Weights) -> None:
        checkpoint, backend = weights.checkpoint, weights.backend
        config = checkpoint.config.get_text_config()
        self.backend = backend
        self.context = context_of(config)
        model = pretrained(transformers.AutoModelForCausalLM, weights)
        for unused in ("vision_tower", "multi_modal_projector"):  # Gemma 3 is served for text alone
            if hasattr(model.base_model, unused):
                delattr(model.base_model, unused)
        self.vocabulary, self.media_width = model.get_input_embeddings().weight.shape
        self._model = model

        probe, first = _Probe(), torch.zeros(1, dtype=torch.int64)
        self._run(first, first, first, probe)
        if len(set(probe.shapes)) != 1 or len(probe.shapes) != 2 * config.num_hidden_layers:
            raise LoadError(f"{type(model).__name__} is not supported: its layers do not all keep KV of one shape.")
        self.kv_shape = KvShape(config.num_hidden_layers, *probe.shapes[0])

        use_backend_matrices(model, backend, dict(_makers(model, config, weights.sharder)))
        self.weight_bytes = tensor_bytes(model.to(backend.device))

    def forward(self, step: Step, pool: KvPool) -> Tensor:
        return self._run(step.ids, step.positions, step.keep, PagedPass(pool, step.batch))

    def _run(self, ids: Tensor, positions: Tensor, keep: Tensor, attention: PagedPass | _Probe) -> Tensor:
        output = self._model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=keep,
            quartet_pass=attention,
        )
        logits: Tensor = output.logits[0]
        return logits
