"""Shrinks any of transformers' configs to a tiny one, keeping its switches and each of its kinds of layer."""

import copy
import re

import torch
import transformers

VOCABULARY = 320
WIDTH = 64
HEADS = 4
HEAD_SIZE = 16
EXPERTS = 8

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "decoder_layers", "encoder_layers")
# The first pattern that matches a setting's name gives its new value, if the setting is a positive whole number.
_SIZES = {
    r".*vocab_size(_per_layer_input)?": VOCABULARY,
    r"(out_)?hidden_size|n_embd|d_model|embedding_size|word_embed_proj_dim|lru_width|embed_dim": WIDTH,
    r"adapter_(in|out)_dim|adapter_input_size|text_hidden_size|projector_hidden_size": WIDTH,
    r"hidden_size_per_layer_input|laurel_rank": 8,
    r"(linear_num_key|linear_num_value|linear_num|.*_attention|num|n)_heads": HEADS,
    r"n_head": HEADS,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"qk_head_dim": HEAD_SIZE + 8,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r".*head_dim|mamba_d_head|mamba_headdim|kv_channels|query_pre_attn_scalar": HEAD_SIZE,
    r"index_topk|indexer_budget": 32,
    r"index_n_heads|indexer_n_heads": 32,  # so many that no two tokens both score zero, and tie
    r"mamba_d_ssm": 2 * WIDTH,
    r".*lora_rank|adapter_rank": 24,
    r"mamba_d_state|ssm_state_size|state_size|mamba_dt_rank|time_step_rank": 8,
    r"mamba_chunk_size|chunk_size|block_size": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim).*|n_inner|dff": 48,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_topk|moe_top_k": 2,
    r"(num_local|num|n_routed|moe_num)_experts": EXPERTS,
    r"n_group|n_groups|num_expert_group|mamba_n_groups|mamba_ngroups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"sliding_window(_size)?|attention_window_size|local_attention|attention_chunk_size|floor_scale": 20,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_HALF_MROPE = {"rope_parameters": {**_MROPE["rope_parameters"], "mrope_section": [2, 1, 1]}}
_WITH_HEAD_SIZE = {"head_dim": HEAD_SIZE}
_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_ROUTED = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_shared_experts": 1, "first_k_dense_replace": 1}
_INDEXED = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD_SIZE,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
# What the rules cannot give: settings that a default config leaves empty, and those that must agree with others.
_SPECIAL = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), _WITH_HEAD_SIZE),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"), _MROPE),
    **dict.fromkeys(("glm4v_text", "glm_ocr_text"), _MROPE),
    **{f"molmo{version}_adapter": {"vision_feature_layer": [1, 0]} for version in (2, 3)},
    **dict.fromkeys(("deepseek_v2", "dots1"), _ROUTED),
    "apertus1p5": {"image_token_offset": 200, "audio_token_offset": 232},
    "apertus1p5_vision_tokenizer": {"codebook_size": 32, "base_channels": 32, "latent_channels": WIDTH},
    "wavtokenizer_encoder": {"codebook_size": 32, "codebook_dim": WIDTH},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, WIDTH], "mlp_dim": 48, "output_channels": 16},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], **_ROUTED},
    "ernie4_5_vl_moe_text": {"rope_parameters": {**_MROPE["rope_parameters"], "mrope_section": [3, 3, 2]}},
    "hunyuan_vl_text": _WITH_HEAD_SIZE | _MROPE,
    "qwen4_exp_text": _INDEXED,
    "chameleon": {"vocabulary_map": {"<image>": 300}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, **_FOUR_LAYERS},
    "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
    "emu3_vqgan": {"codebook_size": 32, "base_channels": 32, "channel_multiplier": [1, 1], "attn_resolutions": []},
    "glm4v_moe_text": _HALF_MROPE,
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-2, 1]], "spatial_target_layers": [0]},
    "kolibri1_1": {"index_num_heads": 2, "index_compression": 4, "index_layers": [2], "index_num_local_tokens": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"intermediate_size": 2 * WIDTH},
    "mamba2": {"num_heads": 8},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH},
    "nemotron": {"num_key_value_heads": 2},
    "step3p5": {"sliding_window": 20, "share_expert_dim": 48},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_SIZE},
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_SIZE},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(values):
    """Returns the tiny form of a config's dictionary, and of the configs in it."""
    tiny = {name: _shrink_setting(name, value) for name, value in values.items()}
    heads = values.get("num_attention_heads")
    for name, value in values.items():
        if re.fullmatch(r".*num_(global_)?key_value_heads", name) and _is_size(value):
            tiny[name] = HEADS if value == heads else min(value, 2)
    _shrink_layers(values, tiny)
    if "qk_rope_head_dim" in tiny and values.get("head_dim") == values["qk_rope_head_dim"]:
        tiny["head_dim"] = tiny["qk_rope_head_dim"]
    for rope in (tiny.get("rope_parameters"), tiny.get("rope_scaling")):
        _shrink_rope(rope or {}, tiny)
    tiny |= {name: 1024 for name in ("max_position_embeddings", "n_positions") if 0 < (tiny.get(name) or 0) < 1024}
    if "is_decoder" in tiny:
        tiny["is_decoder"] = True
    tiny.pop("quantization_config", None)
    tiny |= copy.deepcopy(_SPECIAL.get(values.get("model_type"), {}))
    return tiny


def _is_size(value):
    return type(value) is int and value > 0


def _shrink_setting(name, value):
    if isinstance(value, dict):
        return shrink(value) if name.endswith("config") else copy.deepcopy(value)
    if re.fullmatch(r".*token_(id|index)", name):
        # Prompts have no id above 200, so none is taken for a placeholder of media.
        return {"eos_token_id": None, "pad_token_id": 0, "bos_token_id": 1}.get(
            name, 300 + value % 20 if _is_size(value) else None
        )
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
    if size and isinstance(value, list) and all(map(_is_size, value)):
        return [size] * len(value)
    return size if size and _is_size(value) else value


def _shrink_layers(values, tiny):
    """Keeps the first two layers of each kind, where a kind is all that the lists of one entry for each layer say."""
    count_name = next((name for name in _LAYER_COUNTS if _is_size(values.get(name))), None)
    count = values[count_name] if count_name else len(values.get("layers_block_type") or ())
    lists = [name for name, value in values.items() if isinstance(value, list) and len(value) == count > 1]
    kinds = [str([values[name][layer] for name in lists if "type" in name or "rope" in name]) for layer in range(count)]
    kept = [layer for layer, kind in enumerate(kinds) if kinds[:layer].count(kind) < 2]
    tiny |= {name: [tiny[name][layer] for layer in kept] for name in lists}
    tiny |= {name: len(kept) for name in _LAYER_COUNTS if _is_size(values.get(name))}
    for name, value in values.items():
        if name in lists or not isinstance(value, list | dict):
            continue
        if name == "per_layer_config":
            tiny[name] = {kept.index(int(key)): shrink(value[key]) for key in value if int(key) in kept}
            for changes in tiny[name].values():
                if "qk_nope_head_dim" in changes:
                    changes["head_dim"] = HEAD_SIZE + tiny["qk_rope_head_dim"]
                elif "head_dim" in changes:
                    changes["head_dim"] = 2 * HEAD_SIZE
        elif re.fullmatch(r".*(_layers|_layer_ids|_idxs|_indexes|_indices)", name):
            tiny[name] = [kept.index(layer) for layer in value if layer in kept]
            if value and not tiny[name] and "vision" in values.get("model_type", ""):
                tiny[name] = [0]  # or a tower would lose its deepstack features, or its global attention
    if "kv_source_layers" in lists:  # a layer whose source is gone keeps its own KV
        sources = tiny["kv_source_layers"]
        tiny["kv_source_layers"] = [kept.index(layer) if layer in kept else own for own, layer in enumerate(sources)]
    if values.get("num_kv_shared_layers"):
        tiny["layer_types"] = ["sliding_attention", "full_attention"] * 2
        if tiny.get("per_layer_config"):
            tiny["per_layer_config"] = dict.fromkeys((1, 3), tiny["per_layer_config"][3])
        tiny["num_kv_shared_layers"] = 2
    if values.get("attn_layer_period"):
        tiny |= {"attn_layer_period": 2, "attn_layer_offset": 1}


def _shrink_rope(rope, tiny):
    rotated_pairs = int(HEAD_SIZE * rope.get("partial_rotary_factor", tiny.get("partial_rotary_factor") or 1)) // 2
    if "mrope_section" in rope:
        rotated_pairs = tiny.get("qk_rope_head_dim", 0) // 2 or rotated_pairs
        third = rotated_pairs // 3
        rope["mrope_section"] = [rotated_pairs - 2 * third, third, third]
    for name in {"short_factor", "long_factor"} & rope.keys():
        rope[name] = rope[name][:: len(rope[name]) // rotated_pairs][:rotated_pairs]


def save_shrunk(folder, config, **changes):
    """Saves a tiny form of a config's model, with large seeded weights, and returns transformers' own model of it."""
    tiny = type(config).from_dict(shrink(config.to_dict()))
    tiny.update(changes)
    is_multimodal = type(tiny) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(tiny), dtype=torch.float32).num_parameters()
    if size > 50_000_000:
        raise ValueError(f"It still has {size} weights.")
    torch.manual_seed(0)
    model = auto.from_config(tiny, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.125)
        elif parameter.is_floating_point():
            parameter.data += 0.2 * torch.randn_like(parameter)
    embedding = model.get_input_embeddings()
    if embedding.padding_idx is not None:  # as in a trained model. Some models make it so as they load.
        embedding.weight.data[embedding.padding_idx] = 0
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
