"""Tiny checkpoints of the models whose sound takes the general path, and what transformers makes of a question."""

import json

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.shrinking import VOCABULARY, WIDTH, shrink
from tests.support.zoo import make_template, split

CLASS_NAMES = {
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}

_QWEN_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_QWEN_IMAGE_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
}
_QWEN_TOWER = {"output_dim": WIDTH, "downsample_hidden_size": 8, "num_mel_bins": 80}
_QWEN = {"tokens": _QWEN_TOKENS, "shown": "<|audio_start|><|audio_pad|><|audio_end|>"}
_OMNI = {
    **_QWEN,
    "tokens": _QWEN_TOKENS | _QWEN_IMAGE_TOKENS,
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "extractor": ("WhisperFeatureExtractor", {}),
    "processor": "Qwen3OmniMoeProcessor",
    "config": {
        "audio_config": _QWEN_TOWER,
        "vision_config": {"deepstack_visual_indexes": [0]},
        "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}},
    },
}
_GEMMA_TOKENS = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_GEMMA_TOKENS |= {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_MUSE_STAGES = {"hidden_sizes": [16] * 4, "depths": [1] * 4}
_CODEC = {"num_filters": 2, "depths": [1] * 7}
_GRANITE = {"config": {"encoder_config": {"hidden_dim": WIDTH}, "projector_config": {"encoder_hidden_size": WIDTH}}}
_WHISPER = ("WhisperFeatureExtractor", {"feature_size": 128})

# For each model type that needs them: its named tokens, what its template shows for a recording, its feature
# extractor, and the changes to its default config before it is shrunk ("default") and after ("config").
SOUND_FAMILIES = {
    "qwen3_asr": {
        **_QWEN,
        "extractor": ("Qwen3ASRFeatureExtractor", {"feature_size": 80}),
        "config": {"audio_config": {**_QWEN_TOWER, "max_position_embeddings": 13}, "eos_token_id": 256},
    },
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen3_omni_moe": _OMNI,
    "gemma4": {
        "tokens": _GEMMA_TOKENS,
        "default": {"audio_config": {}, "vision_config": {}, "text_config": {"use_bidirectional_attention": "vision"}},
        "config": {"audio_config": {"subsampling_conv_channels": [128, 8], "output_proj_dims": 32}},
    },
    "gemma4_unified": {"tokens": _GEMMA_TOKENS, "default": {"audio_config": {}, "vision_config": {}}},
    "glmasr": {"extractor": _WHISPER, "config": {"audio_config": {"intermediate_size": 4 * WIDTH}}},
    "audioflamingo3": {"extractor": _WHISPER},
    "musicflamingo": {"extractor": _WHISPER, "tokens": {"audio_token": "<sound>"}},
    "omniasr": {"config": {"audio_config": {"conv_dim": [16] * 7}}},
    "granite_speech": _GRANITE,
    "granite_speech_plus": _GRANITE,
    "fun_asr_nano": {"config": {"adaptor_config": {"intermediate_size": WIDTH // 4}}},
    "kyutai_speech_to_text": {"config": {"codec_config": {"upsample_groups": WIDTH, "num_filters": 2}}},
    "muse_spark": {
        "config": {"audio_config": {"num_hidden_layers": 4, "patch_sizes": [16, 6, 5, 4], **_MUSE_STAGES}},
    },
    "nemo_speechlm": {
        "extractor": ("NemotronAsrStreamingFeatureExtractor", {"feature_size": 128}),
        "config": {
            "audio_config": {"diarization_config": {"head_config": {"audio_hidden_size": WIDTH}}},
            "word_timestamp_config": {"blank_token_id": 0},
        },
    },
    "apertus1p5": {
        "config": {
            "text_config": {"output_vocab_size": 270},
            "vision_config": {"codebook_size": 10, "base_channels": 32},
            "audio_config": {"codebook_dim": WIDTH, "codebook_size": 20, "num_filters": 2},
            "image_token_offset": 270,
            "audio_token_offset": 280,
        },
    },
    "vibevoice_asr": {
        "shown": "<audio> of <|AUDIO_DURATION|> seconds",
        "config": {"acoustic_tokenizer_encoder_config": _CODEC, "semantic_tokenizer_encoder_config": _CODEC},
    },
}


def _merge(values, changes):
    for name, change in changes.items():
        values[name] = _merge(values.get(name) or {}, change) if isinstance(change, dict) else change
    return values


def _save_tokenizer(folder, family):
    tokens = family.get("tokens", {"audio_token": "<audio>"})
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end_of_utterance>", "<padding>", *tokens.values()])
    template = make_template(family.get("image", "<image>"), family.get("shown", tokens["audio_token"]))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, extra_special_tokens=tokens, pad_token="<padding>"
    )
    tokenizer.add_tokens([f"<{token}>" for token in range(len(tokenizer), VOCABULARY)])
    tokenizer.save_pretrained(folder)
    return tokenizer


def _tiny_config(model_type, family, tokenizer):
    is_whole_omni = model_type == "qwen3_omni_moe"
    default = transformers.AutoConfig.for_model(
        "qwen3_omni_moe_thinker" if is_whole_omni else model_type, **family.get("default", {})
    )
    values = _merge(shrink(default.to_dict()), family.get("config", {}))
    values["audio_token_index" if "audio_token_index" in values else "audio_token_id"] = tokenizer.audio_token_id
    if "image" in family:
        values["image_token_id"] = tokenizer.image_token_id
        values["vision_start_token_id"] = tokenizer.vision_bos_token_id
        values["audio_start_token_id"] = tokenizer.audio_bos_token_id
    if is_whole_omni:
        return transformers.Qwen3OmniMoeConfig(thinker_config=values, enable_audio_output=False)
    return type(default).from_dict(values)


def save_sound_model(folder, model_type):
    """Saves a tiny model with large seeded weights, and returns transformers' model that gives its text."""
    family = SOUND_FAMILIES.get(model_type, {})
    config = _tiny_config(model_type, family, _save_tokenizer(folder, family))
    model_class = getattr(transformers, CLASS_NAMES[model_type])
    with torch.device("meta"):
        size = model_class(config).num_parameters()
    assert size < 100_000_000, size
    torch.manual_seed(0)
    model = model_class(config)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.125)
        elif parameter.is_floating_point():
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    model = model_class.from_pretrained(folder, dtype=torch.float32).eval()
    return getattr(model, "thinker", model)


def save_sound_processor(folder, model_type):
    """Saves the files of a tiny model's processor, and returns transformers' processor without video."""
    family = SOUND_FAMILIES.get(model_type, {})
    config_class = transformers.CONFIG_MAPPING[model_type]
    if "extractor" in family:
        name, options = family["extractor"]
        extractor = getattr(transformers, name)(**options)
    else:
        extractor = transformers.FEATURE_EXTRACTOR_MAPPING[config_class]()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = {"feature_extractor": extractor, "audio_processor": extractor, "tokenizer": tokenizer}
    saved = json.loads(extractor.to_json_string())
    if "image" in family:  # as in the published checkpoint, the two share a file
        parts["image_processor"] = Qwen2VLImageProcessorPil(patch_size=16, min_pixels=32**2, max_pixels=200**2)
        saved |= json.loads(parts["image_processor"].to_json_string())
    (folder / "preprocessor_config.json").write_text(json.dumps(saved))

    base = getattr(transformers, family.get("processor", ""), None) or transformers.PROCESSOR_MAPPING[config_class]
    options = {"audio_token": tokenizer.audio_token} if "audio_token" in base.__init__.__code__.co_varnames else {}
    (folder / "processor_config.json").write_text(json.dumps(options))
    # Some processors only check that a text has one recording, and do well with more.
    unchecked = dict.fromkeys(("check_argument_for_proper_class", "validate_inputs"), lambda *_, **__: None)
    without_video = type(base.__name__, (base,), unchecked)
    return without_video(**{name: parts.get(name) for name in base.get_attributes()}, **options)


def prompt_text(processor, parts):
    return processor.tokenizer.apply_chat_template(split(parts)[0], tokenize=False)


def reference_inputs(processor, parts):
    """Returns the model's arguments for a message.

    In a batch, transformers pads the shorter recording's samples, which changes the last frames of its spectrum. So
    each recording's features are made alone, and then padded.
    """
    _, images, sounds = split(parts)
    media = {"images": images} if images else {}
    inputs = dict(processor(text=[prompt_text(processor, parts)], audio=sounds, return_tensors="pt", **media))
    alone = [processor(text=[processor.audio_token], audio=[samples], return_tensors="pt") for samples in sounds]
    features = [each["input_features"] for each in alone if "input_features" in each]
    inputs |= {"input_features": torch.zeros_like(inputs["input_features"])} if features else {}
    for index, window in enumerate(window for batch in features for window in batch):
        inputs["input_features"][index, : window.shape[0], : window.shape[1]] = window
    return inputs
