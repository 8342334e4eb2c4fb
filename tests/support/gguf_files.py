"""Writes a tiny model as GGUF with the `gguf` package, laid out as llama.cpp's converter would."""

import re

import gguf
import numpy as np
import torch
import transformers

from tests.support.engine import tiny_config

TEMPLATE = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
TOKENS = [*gguf.vocab.bytes_to_unicode().values(), "ab", "12", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_SIZES = {"vocab_size": len(TOKENS), "hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
# The package cannot quantise to these types, so their blocks are random. These are the places of their float16 scales.
_SCALE_OFFSETS = {
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_XS": [0],
    "IQ4_NL": [0],
}


def quantized(weight, type_name):
    """Returns rows in one of ggml's types, which are as large as the weight's, and the values that they stand for."""
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in _SCALE_OFFSETS:
        rows = gguf.quantize(weight, kind)
        return rows, gguf.dequantize(rows, kind)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(weight.view(np.uint32).flat[0])
    blocks = random.integers(256, size=(weight.size // block_values, block_bytes), dtype=np.uint8)
    rows = blocks.reshape(*weight.shape[:-1], -1)
    offsets = _SCALE_OFFSETS[type_name]
    scales = random.uniform(0.5, 1, (len(blocks), len(offsets)))
    if len(offsets) == 2:  # the second is that of the minimums, which is to put the weights around zero
        scales[:, 1] *= (2 ** int(type_name[1]) - 1) / 2
    for _ in range(2):
        for offset, column in zip(offsets, scales.T, strict=True):
            blocks[:, offset : offset + 2] = column.astype(np.float16)[:, None].view(np.uint8)
        values = gguf.dequantize(rows, kind)
        scales *= weight.std() / values.std()
    return rows, values


def save_gguf(file, model_type, types="Q8_0", keys=None, tensors=None, split_tensors=0, **changes):
    """Saves a seeded model, and returns transformers' model of the weights as the `gguf` package dequantises them."""
    config = tiny_config(model_type, **{**_SIZES, **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return write_gguf(file, model, types, keys, tensors, split_tensors)


def write_gguf(file, model, types, keys=None, tensors=None, split_tensors=0):
    """Saves a model, and returns it with its weights replaced by those that the file has.

    `types` is the matrices' type, or maps patterns of their names to types. `keys` and `tensors` go into the file too.
    """
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(file, architecture, split_max_tensors=split_tensors)
    _add_config(writer, config)
    _add_tokenizer(writer)
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        writer.add_tensor(name, tensor)
    types = {"": types} if isinstance(types, str) else types
    for name, weight in _named_as_in_gguf(model, architecture):
        is_matrix = weight.ndim > 1 and "ffn_gate_inp" not in name
        type_name = next(kind for pattern, kind in types.items() if re.search(pattern, name)) if is_matrix else "F32"
        rows, values = quantized(weight.contiguous().numpy().copy(), type_name)
        weight.copy_(torch.tensor(values))
        if architecture in ("llama", "granite") and name.split(".")[-2] in ("attn_q", "attn_k"):
            heads = config.num_attention_heads if "attn_q" in name else config.num_key_value_heads
            rows = rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            rows = rows + 1
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def tokenizer_keys(folder):
    """Returns the metadata of a checkpoint's byte-level tokenizer and its template, for `write_gguf`."""
    special = gguf.SpecialVocab(folder, load_merges=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = range(len(tokenizer))
    return {
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(ids),
        "tokenizer.ggml.token_type": [3 if index in tokenizer.added_tokens_decoder else 1 for index in ids],
        "tokenizer.ggml.merges": special.merges,
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _named_as_in_gguf(model, architecture):
    (member,) = (member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        layer, is_experts, stack = name.removeprefix("model.layers.").partition(".mlp.experts.")
        if not is_experts:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), parameter.data
        elif stack == "down_proj":
            yield f"blk.{layer}.ffn_down_exps.weight", parameter.data
        else:
            gate, up = parameter.data.chunk(2, dim=1)
            yield f"blk.{layer}.ffn_gate_exps.weight", gate
            yield f"blk.{layer}.ffn_up_exps.weight", up


def _add_config(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    adders = {
        "head_dim": writer.add_key_length,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "sliding_window": writer.add_sliding_window,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    for name, add in adders.items():
        if getattr(config, name, None):
            add(getattr(config, name))


def _add_tokenizer(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL if len(token) > 2 else gguf.TokenType.NORMAL for token in TOKENS])
    writer.add_token_merges(["a b", "1 2"])
    writer.add_bos_token_id(TOKENS.index("<s>"))
    writer.add_eos_token_id(TOKENS.index("</s>"))
    writer.add_chat_template(TEMPLATE)
