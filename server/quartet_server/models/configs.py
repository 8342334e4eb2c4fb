"""Reads a decoder's context length and KV shape from its transformers config."""

from typing import Any

from quartet_server.kernels.backend import KvShape

UNBOUNDED_CONTEXT = 1 << 20
"""The context of a model that has no positions, and so no limit of its own."""


def context_of(config: Any) -> int:
    """Returns the most tokens that a sequence may hold."""
    context = int(getattr(config, "max_position_embeddings", None) or UNBOUNDED_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Some configs give the length before scaling, and some the length after it.
        return max(context, int(rope["factor"] * rope.get("original_max_position_embeddings", context)))
    return context


def short_context_of(config: Any) -> int | None:
    """Returns the length past which LongRoPE takes its long factors, or None if the model has no LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


def kv_shape_of(config: Any) -> KvShape:
    """Returns the shape of one token's KV in the whole model, before tensor parallelism splits it."""
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = heads
    if hasattr(type(config), "num_key_value_heads"):  # a family that does not know this key ignores it
        kv_heads = config.num_key_value_heads or heads
    return KvShape(config.num_hidden_layers, kv_heads, head_size)
