"""Makes transformers' config from a GGUF file's metadata, so that it computes what llama.cpp would.

transformers' own reader is not used for this, since it leaves out what it has no table entry for, such as the scaling
of RoPE and the size of Qwen3's heads. Here a key that is not understood is refused.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quartet_server.models.errors import LoadError
from quartet_server.storage.safetensors_format import StoredTensor

Tensors = Mapping[str, StoredTensor]
Values = dict[str, Any]

_REQUIRED: Any = object()
_NOT_NEEDED = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length")
_OTHER_WAY = "Use the model's checkpoint in safetensors."


class _Keys:
    """The keys of the file's architecture, without that prefix. Each is taken once, so that what is left is known."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._left = {
            key.removeprefix(self._prefix): value for key, value in metadata.items() if key.startswith(self._prefix)
        }

    def take(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Returns a key's value. A number must be positive, and 0 counts as absent."""
        value = self._left.pop(key, None)
        if value is None or (value == 0 and kind is not bool):
            if default is _REQUIRED:
                raise LoadError(f"The GGUF file's metadata lacks {self._prefix}{key}.")
            return default
        is_out_of_range = type(value) in (int, float) and not 0 < value < math.inf
        if is_out_of_range or type(value) is not kind:
            raise self.refusal(key, value)
        return value

    def expect(self, key: str, value: Any) -> None:
        """Refuses any other value of a key, which may be absent."""
        found = self.take(key, type(value), value)
        if found != value:
            raise self.refusal(key, found)

    def refuse_the_rest(self) -> None:
        for key, value in self._left.items():
            if key not in _NOT_NEEDED and value != 0:
                raise self.refusal(key, value)

    def refusal(self, key: str, value: object) -> LoadError:
        return LoadError(
            f"The GGUF file sets {self._prefix}{key[:200]} to {str(value)[:100]}, which is not supported. {_OTHER_WAY}"
        )


def read_config(metadata: Mapping[str, Any], tensors: Tensors) -> Any:
    architecture = str(metadata.get("general.architecture"))
    if architecture not in _ARCHITECTURES:
        raise LoadError(
            f'The GGUF file\'s architecture is "{architecture[:100]}", which is not supported. From GGUF, Quartet '
            f"serves {', '.join(_ARCHITECTURES)}. {_OTHER_WAY}"
        )
    keys = _Keys(metadata, architecture)
    values = _shared_values(keys, tensors)
    values |= _ARCHITECTURES[architecture](keys, values)
    keys.refuse_the_rest()
    try:
        return transformers.AutoConfig.for_model(**values)
    except (StrictDataclassError, ValueError) as error:
        raise LoadError(f"The GGUF file's metadata describes no model: {' '.join(str(error).split())}") from error


def _shared_values(keys: _Keys, tensors: Tensors) -> Values:
    layers = keys.take("block_count", int)
    for name in ("token_embd.weight", f"blk.{layers - 1}.attn_norm.weight"):
        if name not in tensors:
            raise LoadError(f"The GGUF file has no tensor {name}, so it is not a whole language model.")
    width = keys.take("embedding_length", int)
    heads = keys.take("attention.head_count", int)
    head_size = keys.take("attention.key_length", int, width // heads)
    keys.expect("attention.value_length", head_size)
    keys.expect("rope.dimension_count", head_size)
    keys.expect("attention.causal", True)
    return {
        "num_hidden_layers": layers,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": keys.take("feed_forward_length", int),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.take("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.take("context_length", int),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the generation config has the end tokens
    }


def _rope(keys: _Keys) -> Values:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", float, 10000.0)}
    scaling = keys.take("rope.scaling.type", str, "linear")
    factor = keys.take("rope.scaling.factor", float, 1.0)
    if scaling not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", scaling)
    if scaling != "none" and factor != 1:
        rope |= {"rope_type": scaling, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = keys.take("rope.scaling.original_context_length", int)
        rope["beta_fast"] = keys.take("rope.scaling.yarn_beta_fast", float, 32.0)
        rope["beta_slow"] = keys.take("rope.scaling.yarn_beta_slow", float, 1.0)
        rope["truncate"] = keys.take("rope.scaling.yarn_truncate", bool, True)
    return rope


def _llama(keys: _Keys, _: Values) -> Values:
    """Mistral and Mixtral go by this name too."""
    experts = keys.take("expert_count", int, None)
    if not experts:
        return {"model_type": "llama"}
    chosen = keys.take("expert_used_count", int)
    return {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": chosen}


def _granite(keys: _Keys, shared: Values) -> Values:
    keys.expect("rope.scaling.finetuned", True)  # which here says whether there is RoPE at all
    return {
        "model_type": "granite",
        "attention_multiplier": keys.take("attention.scale", float, shared["head_dim"] ** -0.5),
        "embedding_multiplier": keys.take("embedding_scale", float, 1.0),
        "residual_multiplier": keys.take("residual_scale", float, 1.0),
        "logits_scaling": keys.take("logit_scale", float, 1.0),
    }


def _qwen3_moe(keys: _Keys, _: Values) -> Values:
    return {
        "model_type": "qwen3_moe",
        "num_experts": keys.take("expert_count", int),
        "num_experts_per_tok": keys.take("expert_used_count", int),
        "moe_intermediate_size": keys.take("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


def _gemma3(keys: _Keys, shared: Values) -> Values:
    layers = shared["num_hidden_layers"]
    window = keys.take("attention.sliding_window", int, None)
    period = keys.take("attention.sliding_window_pattern", int, 6) if window else 1
    sliding_rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", float, 10000.0)}
    # No key has the scale of attention. It differs for the 27B model, which llama.cpp too knows by its layers.
    scalar = shared["hidden_size"] // shared["num_attention_heads"] if layers == 62 else shared["head_dim"]
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or shared["max_position_embeddings"],
        "layer_types": ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)],
        "rope_parameters": {"full_attention": shared["rope_parameters"], "sliding_attention": sliding_rope},
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": keys.take("final_logit_softcapping", float, None),
    }


_ARCHITECTURES: dict[str, Callable[[_Keys, Values], Values]] = {
    "llama": _llama,
    "granite": _granite,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
}


def scale_rope(config: Any, divisors: Tensor) -> None:
    """Has the config divide each of RoPE's frequencies by its number, which is how GGUF has Llama 3's scaling."""
    plain = config.rope_parameters
    if plain.get("rope_type") != "default" or divisors.shape != (config.head_dim // 2,) or not (divisors > 0).all():
        raise LoadError(f"The GGUF file's rope_freqs do not fit its other settings of RoPE. {_OTHER_WAY}")
    wanted = plain["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim) / divisors
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config.rope_parameters = {**plain, **llama3, "rope_type": "llama3", "factor": float(divisors.max())}
    if torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](config)[0], wanted, rtol=1e-5, atol=0):
        return
    # LongRoPE takes any divisors. It is the second choice, since it cannot run in a CUDA graph.
    config.rope_parameters = {
        **plain,
        **dict.fromkeys(("short_factor", "long_factor"), divisors.tolist()),
        **dict.fromkeys(("factor", "attention_factor"), 1.0),
        "rope_type": "longrope",
        "original_max_position_embeddings": config.max_position_embeddings,
    }
