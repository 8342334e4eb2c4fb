"""The fused decoder, for models whose layers are Llama's. The backend runs the whole stack of layers in one call."""

import importlib
from typing import Any

import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.engine.kvcache.spec import CacheShape
from quartet_server.kernels.backend import Attention, LlamaPass, LlamaWeights, Norm, Projection, joined, tensor_bytes
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.configs import context_of, kv_shape_of, short_context_of
from quartet_server.models.errors import LoadError
from quartet_server.models.family import DecoderPart
from quartet_server.models.long_rope import rotate_by_length
from quartet_server.models.lora import LayerShapes
from quartet_server.models.sharding import shard_inputs, slice_outputs, tensor_parallel_sizes
from quartet_server.models.weights import Weights

# The model types that this decoder serves, each with the class in transformers that computes its rotary embedding.
# A new one must also be checked against `has_qk_norm` and `_sliding_window` below, which go by the type's name.
_ROTARY_CLASSES = {
    "llama": "LlamaRotaryEmbedding",
    "mistral": "MistralRotaryEmbedding",
    "qwen2": "Qwen2RotaryEmbedding",
    "qwen2_5_omni_text": "Qwen2_5OmniRotaryEmbedding",
    "qwen2_5_vl_text": "Qwen2_5_VLRotaryEmbedding",
    "qwen3": "Qwen3RotaryEmbedding",
    "qwen3_vl_text": "Qwen3VLTextRotaryEmbedding",
}
# Where checkpoints keep a language model. transformers has renamed these over time, and reads them all.
_MODEL_PREFIXES = [
    f"{outer}{inner}."
    for outer in ("", "thinker.")
    for inner in ("model", "model.text_model", "model.language_model", "language_model.model", "language_model")
]
_LM_HEAD = "lm_head"
_LM_HEAD_NAMES = [_LM_HEAD, "language_model.lm_head", "thinker.lm_head"]


def is_llama_shaped(config: Any) -> bool:
    """Tells whether `LlamaDecoder` can run the language model that has this config."""
    return (
        config.model_type in _ROTARY_CLASSES
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


def llama_part(checkpoint: Checkpoint, model_config: Any, deepstack: int = 0) -> DecoderPart:
    """Describes the language model of `model_config`, which may be a multimodal model's config.

    `deepstack` is the number of further features that come with each row of an image's embedding, as in Qwen3-VL.
    They are added to the hidden states of the first layers, one to each.
    """
    config = getattr(model_config, "text_config", model_config)
    if not is_llama_shaped(config):
        raise LoadError(f"{model_config.model_type} with a {config.model_type} language model is not supported.")
    if deepstack >= config.num_hidden_layers:
        raise LoadError(f"{deepstack} deepstack features do not fit {config.num_hidden_layers} layers.")
    prefix = checkpoint.prefix(*_MODEL_PREFIXES, holding="embed_tokens.weight")
    tied = getattr(model_config, "tie_word_embeddings", False) or getattr(config, "tie_word_embeddings", False)
    head = _lm_head_name(checkpoint, tied)
    body_prefixes = [prefix + name for name in ("embed_tokens.", "layers.", "norm.")]
    head_prefixes = [f"{name}." for name in _LM_HEAD_NAMES]
    return DecoderPart(
        prefixes=(*body_prefixes, *head_prefixes),
        tensor_parallel_sizes=tensor_parallel_sizes(config.num_attention_heads, config.num_key_value_heads),
        load=lambda weights: LlamaDecoder(weights, config, prefix, head, deepstack),
        width=config.hidden_size,
        cache_shape=lambda _: _cache_shape(config),
        context=context_of(config),
        vocabulary=config.vocab_size,
        adaptable=_adaptable_layers(config),
    )


def _layer_shapes(config: Any) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of each of a layer's matrices."""
    shape = kv_shape_of(config)
    width = config.hidden_size
    query_width = config.num_attention_heads * shape.head_size
    return {
        "self_attn.q_proj": (query_width, width),
        "self_attn.k_proj": (shape.heads * shape.head_size, width),
        "self_attn.v_proj": (shape.heads * shape.head_size, width),
        "self_attn.o_proj": (width, query_width),
        "mlp.gate_proj": (config.intermediate_size, width),
        "mlp.up_proj": (config.intermediate_size, width),
        "mlp.down_proj": (width, config.intermediate_size),
    }


def _adaptable_layers(config: Any) -> LayerShapes:
    shapes = _layer_shapes(config).items()
    in_layers = {f"layers.{index}.{name}": shape for index in range(config.num_hidden_layers) for name, shape in shapes}
    return in_layers | {_LM_HEAD: (config.vocab_size, config.hidden_size)}


def _lm_head_name(checkpoint: Checkpoint, tied: bool) -> str | None:
    """Returns the name of the stored output head, or None if the token embedding serves as one."""
    for name in _LM_HEAD_NAMES:
        if f"{name}.weight" in checkpoint:
            return name
    return None if tied else _LM_HEAD_NAMES[0]  # so that loading fails, and names the tensor that is missing


class LlamaDecoder(Decoder):
    """This rank's shard of a Llama-shaped language model, whose tensors are under `prefix`.

    `head` names the output head, or is None if it is tied to the embedding. `llama_part` explains `deepstack`.
    """

    def __init__(self, weights: Weights, config: Any, prefix: str, head: str | None, deepstack: int) -> None:
        checkpoint = weights.checkpoint
        backend = weights.backend
        shape = kv_shape_of(config)
        heads = config.num_attention_heads
        if heads % shape.heads or shape.head_size % 2:
            raise LoadError(f"{heads} heads of {shape.head_size} cannot share {shape.heads} KV heads.")
        self.backend = backend
        self.cache_shape = _cache_shape(config)
        self.short_context = short_context_of(config)
        self.context = context_of(config)
        self.vocabulary = config.vocab_size
        self.media_width = config.hidden_size * (1 + deepstack)
        self._epsilon = config.rms_norm_eps
        self._all_reduce = weights.tp_group.sum if weights.tp_group.size > 1 else None

        embedding = f"{prefix}embed_tokens"
        embedding_shape = (config.vocab_size, config.hidden_size)
        # transformers does not tie two tensors that are both stored and that differ, whatever the config says.
        if head is None or _equal_weights(checkpoint, head, embedding, embedding_shape):
            head = embedding
        self._lm_head = weights.sharder.vocab_parallel(checkpoint.projection(head, *embedding_shape).as_layer(_LM_HEAD))
        self._embed_tokens = self._lm_head if head == embedding else weights.load_embedding(embedding, *embedding_shape)
        self._layers = backend.llama_layers(
            config.num_hidden_layers, lambda index: self._read_layer(weights, config, prefix, index)
        )
        norm = checkpoint.tensor(f"{prefix}norm.weight", config.hidden_size)
        self._norm = norm.to(backend.device, backend.dtype, copy=True)
        self._rotary = _rotary_embedding(config).to(backend.device)
        self.replayable = True
        self.weight_bytes = self._layers.nbytes + tensor_bytes(self._embed_tokens, self._lm_head, self._norm)

    @property
    def step_tokens(self) -> int:
        return min(self.backend.step_tokens, self.backend.fused_step_tokens)

    def forward(self, step: Step, cache: KvCache) -> Tensor:
        hidden = self._embed_tokens.rows(step.ids)  # [rows, width]
        deepstack = []
        if step.media is not None:
            media_rows, embeddings = step.media  # the embeddings are [media rows, width * (1 + deepstack)]
            hidden[media_rows], *features_by_layer = embeddings.split(hidden.shape[1], dim=1)
            deepstack = [(media_rows, features) for features in features_by_layer]
        cos, sin = rotate_by_length(self._rotary, hidden, step, self.short_context)
        layer_pass = LlamaPass((cos[0], sin[0]), cache.pool, step.batch, step.keep, deepstack, self._all_reduce)
        hidden = self._layers(hidden, layer_pass)
        return self._lm_head.fused(hidden, Norm(self._norm, self._epsilon))

    def _read_layer(self, weights: Weights, config: Any, prefix: str, index: int) -> LlamaWeights:
        """Returns this rank's shard of one layer's weights, for the backend to pack."""
        layer = f"{prefix}layers.{index}."
        width = config.hidden_size
        intermediate = config.intermediate_size
        shape = kv_shape_of(config)
        head_size = shape.head_size
        query_width = config.num_attention_heads * head_size
        tp_group = weights.tp_group
        tensor = weights.checkpoint.tensor
        shapes = _layer_shapes(config)

        def projection(name: str) -> Projection:
            return weights.checkpoint.projection(layer + name, *shapes[name]).as_layer(f"layers.{index}.{name}")

        kv_shard = tp_group.kv_cut(shape.heads, head_size)
        queries = slice_outputs(projection("self_attn.q_proj"), tp_group.cut(query_width))
        keys = slice_outputs(projection("self_attn.k_proj"), kv_shard)
        values = slice_outputs(projection("self_attn.v_proj"), kv_shard)
        has_qk_norm = config.model_type.startswith("qwen3")
        return LlamaWeights(
            attention_norm=tensor(f"{layer}input_layernorm.weight", width),
            qkv=joined([queries, keys, values]),
            query_norm=tensor(f"{layer}self_attn.q_norm.weight", head_size) if has_qk_norm else None,
            key_norm=tensor(f"{layer}self_attn.k_norm.weight", head_size) if has_qk_norm else None,
            out=shard_inputs(projection("self_attn.o_proj"), tp_group),
            feed_forward_norm=tensor(f"{layer}post_attention_layernorm.weight", width),
            gate=slice_outputs(projection("mlp.gate_proj"), tp_group.cut(intermediate)),
            up=slice_outputs(projection("mlp.up_proj"), tp_group.cut(intermediate)),
            down=shard_inputs(projection("mlp.down_proj"), tp_group),
            heads=config.num_attention_heads // tp_group.size,
            epsilon=config.rms_norm_eps,
            attention=Attention(head_size**-0.5, window=_sliding_window(config, index)),
        )


def _equal_weights(checkpoint: Checkpoint, first: str, second: str, shape: tuple[int, int]) -> bool:
    if checkpoint.is_quantized(f"{first}.weight"):
        return False
    return torch.equal(checkpoint.tensor(f"{first}.weight", *shape), checkpoint.tensor(f"{second}.weight", *shape))


def _rotary_embedding(config: Any) -> Any:
    """Builds transformers' own rotary embedding, so that every kind of RoPE scaling matches it."""
    package = config.model_type.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    return getattr(module, _ROTARY_CLASSES[config.model_type])(config)


def _cache_shape(config: Any) -> CacheShape:
    """The layers share one pool, so old pages are dropped only if every layer has the window."""
    windows = [_sliding_window(config, layer) or context_of(config) for layer in range(config.num_hidden_layers)]
    return CacheShape.of(kv_shape_of(config), max(windows) if max(windows) < context_of(config) else None)


def _sliding_window(config: Any, layer: int) -> int | None:
    if config.model_type in ("llama", "qwen3_vl_text"):
        return None
    sliding = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if sliding else None
