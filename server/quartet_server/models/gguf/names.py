"""Gives a GGUF file's tensors the names that they have in transformers' checkpoints."""

import re

from quartet_server.models.errors import LoadError

ROPE_FACTORS = "rope_freqs.weight"
"""The tensor that stands for Llama 3's scaling of RoPE. It goes into the config."""

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_DENSE = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
# The names of a layer's modules, by transformers' model type. In a stack of experts, {} stands for each one's index.
_IN_LAYERS = {
    "llama": _ATTENTION | _DENSE,
    "granite": _ATTENTION | _DENSE,
    "mixtral": {
        **_ATTENTION,
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    },
    "qwen2": _ATTENTION | _DENSE,
    "qwen3": _ATTENTION | _HEAD_NORMS | _DENSE,
    "qwen3_moe": {
        **_ATTENTION,
        **_HEAD_NORMS,
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.{}.gate_proj",
        "ffn_up_exps": "mlp.experts.{}.up_proj",
        "ffn_down_exps": "mlp.experts.{}.down_proj",
    },
    "gemma3_text": {
        **_ATTENTION,
        **_HEAD_NORMS,
        **_DENSE,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


def checkpoint_name(name: str, model_type: str, layers: int) -> str:
    """Returns transformers' name for a tensor. That of a stack of experts has {} in place of the index."""
    if name in _OUTSIDE_LAYERS:
        return _OUTSIDE_LAYERS[name]
    match = re.fullmatch(r"blk\.(0|[1-9][0-9]{0,5})\.(\w+)\.(weight|bias)", name)
    if match and int(match[1]) < layers:
        module = _IN_LAYERS[model_type].get(match[2], "")
        may_have_bias = module.endswith("_proj") and "{}" not in module
        if module and (match[3] == "weight" or may_have_bias):
            return f"model.layers.{match[1]}.{module}.{match[3]}"
    raise LoadError(
        f"The GGUF file has the tensor {name[:200]}, for which Quartet knows no place in a {model_type} model. Use the "
        "model's checkpoint in safetensors."
    )
