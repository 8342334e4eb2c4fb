"""The fused path, for decoders whose layers are Llama's."""

import importlib
from typing import Any

import torch
from torch import Tensor

from quartet_server.engine.decoder import Decoder, Step
from quartet_server.kernels.backend import (
    Attention,
    Backend,
    KvPool,
    KvShape,
    LlamaWeights,
    Projection,
    tensor_bytes,
)
from quartet_server.kernels.reference import rms_norm
from quartet_server.models.checkpoint import Checkpoint, LoadError

_ROTARY_CLASSES = {
    "llama": "LlamaRotaryEmbedding",
    "mistral": "MistralRotaryEmbedding",
    "qwen2": "Qwen2RotaryEmbedding",
    "qwen3": "Qwen3RotaryEmbedding",
}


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


class LlamaDecoder(Decoder):
    def __init__(self, checkpoint: Checkpoint, config: Any, backend: Backend, prefix: str, tied: bool) -> None:
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        if heads % config.num_key_value_heads or head_size % 2:
            raise LoadError(f"{heads} heads of {head_size} cannot share {config.num_key_value_heads} KV heads.")
        self.backend = backend
        self.kv_shape = KvShape(config.num_hidden_layers, config.num_key_value_heads, head_size)
        self.context = context_of(config)
        self.vocabulary, self.width = config.vocab_size, config.hidden_size
        self._epsilon = config.rms_norm_eps

        table = (self.vocabulary, self.width)
        self._embedding = self._head = backend.matrix(checkpoint.projection(f"{prefix}embed_tokens", *table))
        if not tied or _has_own_head(checkpoint, prefix, table):
            self._head = backend.matrix(checkpoint.projection("lm_head", *table))
        self._layers = backend.llama_layers(
            config.num_hidden_layers, lambda index: self._read_layer(checkpoint, config, prefix, index)
        )
        self._norm = checkpoint.tensor(f"{prefix}norm.weight", self.width).to(backend.device, backend.dtype, copy=True)
        family = config.model_type
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        self._rotary = getattr(module, _ROTARY_CLASSES[family])(config).to(backend.device)
        self.weight_bytes = self._layers.nbytes + tensor_bytes(self._embedding, self._head, self._norm)

    def forward(self, step: Step, pool: KvPool) -> Tensor:
        hidden = step.with_media(self._embedding.rows(step.ids))
        cos, sin = self._rotary(hidden, step.positions[None])
        hidden = self._layers(hidden, (cos[0], sin[0]), pool, step.batch, step.keep)
        logits: Tensor = self._head(rms_norm(hidden, self._norm, self._epsilon))
        return logits

    def _read_layer(self, checkpoint: Checkpoint, config: Any, prefix: str, index: int) -> LlamaWeights:
        layer, width, inner = f"{prefix}layers.{index}.", self.width, config.intermediate_size
        heads, size = config.num_attention_heads, self.kv_shape.head_size
        qkv = [
            checkpoint.projection(f"{layer}self_attn.{name}_proj", count * size, width)
            for name, count in (("q", heads), ("k", self.kv_shape.heads), ("v", self.kv_shape.heads))
        ]
        biases = [projection.bias for projection in qkv if projection.bias is not None]
        normed = config.model_type == "qwen3"
        return LlamaWeights(
            attention_norm=checkpoint.tensor(f"{layer}input_layernorm.weight", width),
            qkv=Projection(torch.cat([projection.weight for projection in qkv]), torch.cat(biases) if biases else None),
            query_norm=checkpoint.tensor(f"{layer}self_attn.q_norm.weight", size) if normed else None,
            key_norm=checkpoint.tensor(f"{layer}self_attn.k_norm.weight", size) if normed else None,
            out=checkpoint.projection(f"{layer}self_attn.o_proj", width, heads * size),
            feed_forward_norm=checkpoint.tensor(f"{layer}post_attention_layernorm.weight", width),
            gate=checkpoint.projection(f"{layer}mlp.gate_proj", inner, width),
            up=checkpoint.projection(f"{layer}mlp.up_proj", inner, width),
            down=checkpoint.projection(f"{layer}mlp.down_proj", width, inner),
            heads=heads,
            epsilon=config.rms_norm_eps,
            attention=Attention(size**-0.5, window=_window(config, index)),
        )


def _has_own_head(checkpoint: Checkpoint, prefix: str, table: tuple[int, int]) -> bool:
    """transformers does not tie two tensors that are both stored and that differ, whatever the config says."""
    return "lm_head.weight" in checkpoint and not torch.equal(
        checkpoint.tensor("lm_head.weight", *table), checkpoint.tensor(f"{prefix}embed_tokens.weight", *table)
    )


def _window(config: Any, layer: int) -> int | None:
    sliding = config.model_type == "mistral" or (
        config.model_type != "llama" and config.layer_types[layer] == "sliding_attention"
    )
    return config.sliding_window if sliding else None
