"""Reads a decoder's context length and KV shape from its transformers config."""

from typing import Any

from quartet_server.kernels.backend import KvShape
from quartet_server.models.checkpoint import LoadError


def context_of(config: Any) -> int:
    """Returns the most tokens that a sequence may hold."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # LongRoPE rotates every position differently once any is past its original length, so we stop there.
        return int(rope["original_max_position_embeddings"])
    if not hasattr(config, "max_position_embeddings"):
        raise LoadError("config.json does not say how long the context is.")
    return int(config.max_position_embeddings)


def kv_shape_of(config: Any) -> KvShape:
    """Returns the shape of one token's KV in the whole model, before tensor parallelism splits it."""
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = heads
    if hasattr(type(config), "num_key_value_heads"):  # a family that does not know this key ignores it
        kv_heads = config.num_key_value_heads or heads
    return KvShape(config.num_hidden_layers, kv_heads, head_size)
