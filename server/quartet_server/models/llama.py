"""The fused path, for decoders whose layers are Llama's."""

import importlib
from typing import Any

import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder, Step
from quartet_server.kernels.backend import (
    Attention,
    KvPool,
    KvShape,
    LlamaPass,
    LlamaWeights,
    Norm,
    joined,
    tensor_bytes,
)
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import DecoderPart
from quartet_server.models.sharding import inputs, outputs, working_sizes
from quartet_server.models.weights import Weights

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
_PREFIXES = [
    f"{outer}{inner}."
    for outer in ("", "thinker.")
    for inner in ("model", "model.text_model", "model.language_model", "language_model.model", "language_model")
]
_HEADS = ["lm_head", "language_model.lm_head", "thinker.lm_head"]


def is_llama_shaped(config: Any) -> bool:
    return (
        config.model_type in _ROTARY_CLASSES
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


def context_of(config: Any) -> int:
    """LongRoPE turns every position differently once any is past its first length, so that is as far as it goes."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    if not hasattr(config, "max_position_embeddings"):
        raise LoadError("config.json does not say how long the context is.")
    return int(config.max_position_embeddings)


def kv_shape_of(config: Any) -> KvShape:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    grouped = hasattr(type(config), "num_key_value_heads")  # a family that does not know the key ignores it
    return KvShape(config.num_hidden_layers, (grouped and config.num_key_value_heads) or heads, head_size)


def llama_part(checkpoint: Checkpoint, whole: Any, deepstack: int = 0) -> DecoderPart:
    """The language model of the config `whole`. An embedding row brings `deepstack` more, for the first layers."""
    config = getattr(whole, "text_config", whole)
    if not is_llama_shaped(config):
        raise LoadError(f"{whole.model_type} with a {config.model_type} language model is not supported.")
    if deepstack >= config.num_hidden_layers:
        raise LoadError(f"{deepstack} deepstack features do not fit {config.num_hidden_layers} layers.")
    prefix = checkpoint.prefix(*_PREFIXES, holding="embed_tokens.weight")
    tied = any(getattr(it, "tie_word_embeddings", False) for it in (whole, config))
    head = next((name for name in _HEADS if f"{name}.weight" in checkpoint), None if tied else _HEADS[0])
    return DecoderPart(
        (*(prefix + name for name in ("embed_tokens.", "layers.", "norm.")), *(f"{name}." for name in _HEADS)),
        working_sizes(config.num_attention_heads, config.num_key_value_heads),
        lambda weights: LlamaDecoder(weights, config, prefix, head, deepstack),
        config.hidden_size,
        shape=kv_shape_of(config),
        context=context_of(config),
        vocabulary=config.vocab_size,
    )


class LlamaDecoder(Decoder):
    def __init__(self, weights: Weights, config: Any, prefix: str, head: str | None, deepstack: int) -> None:
        checkpoint, backend, heads = weights.checkpoint, weights.backend, config.num_attention_heads
        self.backend = backend
        self.kv_shape = shape = kv_shape_of(config)
        if heads % shape.heads or shape.head_size % 2:
            raise LoadError(f"{heads} heads of {shape.head_size} cannot share {shape.heads} KV heads.")
        self.context = context_of(config)
        self.vocabulary, self.media_width = config.vocab_size, config.hidden_size * (1 + deepstack)
        self._epsilon = config.rms_norm_eps
        self._total = weights.tp_group.sum if weights.tp_group.size > 1 else None

        table, embedding = (self.vocabulary, config.hidden_size), f"{prefix}embed_tokens"
        self._embedding = self._head = weights.table(embedding, *table)
        # transformers does not tie two tensors that are both stored and that differ, whatever the config says.
        if head and not torch.equal(*(checkpoint.tensor(f"{name}.weight", *table) for name in (head, embedding))):
            self._head = weights.table(head, *table)
        self._layers = backend.llama_layers(
            config.num_hidden_layers, lambda index: self._read_layer(weights, config, prefix, index)
        )
        norm = checkpoint.tensor(f"{prefix}norm.weight", config.hidden_size)
        self._norm = norm.to(backend.device, backend.dtype, copy=True)
        family = config.model_type.removesuffix("_text")
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        self._rotary = getattr(module, _ROTARY_CLASSES[config.model_type])(config).to(backend.device)
        self.replayable = weights.tp_group.size == 1 and config.rope_parameters["rope_type"] not in (
            "dynamic",
            "longrope",
        )
        self.weight_bytes = self._layers.nbytes + tensor_bytes(self._embedding, self._head, self._norm)

    def forward(self, step: Step, pool: KvPool) -> Tensor:
        hidden, additions = self._embedding.rows(step.ids), []
        if step.media is not None:
            rows, embeddings = step.media
            hidden[rows], *deeper = embeddings.split(hidden.shape[1], dim=1)
            additions = [(rows, features) for features in deeper]
        cos, sin = self._rotary(hidden, step.positions[..., None, :])
        hidden = self._layers(hidden, LlamaPass((cos[0], sin[0]), pool, step.batch, step.keep, additions, self._total))
        return self._head.fused(hidden, Norm(self._norm, self._epsilon))

    def _read_layer(self, weights: Weights, config: Any, prefix: str, index: int) -> LlamaWeights:
        layer, width, inner = f"{prefix}layers.{index}.", config.hidden_size, config.intermediate_size
        heads, kv_heads, size = config.num_attention_heads, self.kv_shape.heads, self.kv_shape.head_size
        tp_group, tensor, read = weights.tp_group, weights.checkpoint.tensor, weights.checkpoint.projection
        queries = outputs(read(f"{layer}self_attn.q_proj", heads * size, width), tp_group.cut(heads * size))
        keys, values = (
            outputs(read(f"{layer}self_attn.{name}_proj", kv_heads * size, width), tp_group.kv_cut(kv_heads, size))
            for name in "kv"
        )
        normed = config.model_type.startswith("qwen3")
        return LlamaWeights(
            attention_norm=tensor(f"{layer}input_layernorm.weight", width),
            qkv=joined([queries, keys, values]),
            query_norm=tensor(f"{layer}self_attn.q_norm.weight", size) if normed else None,
            key_norm=tensor(f"{layer}self_attn.k_norm.weight", size) if normed else None,
            out=inputs(read(f"{layer}self_attn.o_proj", width, heads * size), tp_group),
            feed_forward_norm=tensor(f"{layer}post_attention_layernorm.weight", width),
            gate=outputs(read(f"{layer}mlp.gate_proj", inner, width), tp_group.cut(inner)),
            up=outputs(read(f"{layer}mlp.up_proj", inner, width), tp_group.cut(inner)),
            down=inputs(read(f"{layer}mlp.down_proj", width, inner), tp_group),
            heads=heads // tp_group.size,
            epsilon=config.rms_norm_eps,
            attention=Attention(size**-0.5, window=_window(config, index)),
        )


def _window(config: Any, layer: int) -> int | None:
    if config.model_type in ("llama", "qwen3_vl_text"):
        return None
    sliding = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if sliding else None
