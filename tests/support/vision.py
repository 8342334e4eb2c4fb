"""Tiny checkpoints of the vision models that take the general path, and what transformers makes of a question."""

import json

import tokenizers
import transformers

from tests.support.shrinking import VOCABULARY, save_shrunk
from tests.support.zoo import make_template

_QWEN = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_GEMMA = {"image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}


def _qwen(patch_size, **vision):
    images = {"patch_size": patch_size, "min_pixels": 4 * patch_size**2, "max_pixels": 160 * patch_size**2}
    return {"tokens": _QWEN, "shown": _QWEN_IMAGE, "images": images, "config": {"vision_config": vision}}


# For each model type: its named tokens, what its template shows for an image, and the settings of its image processor,
# its processor and its config.
VISION_FAMILIES = {
    "gemma3": {
        "tokens": _GEMMA,
        "shown": "<start_of_image>",
        "images": {"size": {"height": 48, "width": 48}},
        "processor": {"image_seq_length": 36},
        "config": {"mm_tokens_per_image": 36, "vision_config": {"image_size": 48, "patch_size": 4}},
    },
    "gemma4": {
        "tokens": {**_GEMMA, "audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "shown": "<image>",
        "images": {"max_soft_tokens": 70},
        "config": {"text_config": {"use_bidirectional_attention": "vision"}, "vision_config": {}},
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "shown": "[IMG]",
        "images": {"size": {"longest_edge": 168}, "patch_size": 14},
        "processor": {"patch_size": 14, "spatial_merge_size": 2},
    },
    "internvl": {
        "tokens": {
            "image_token": "<IMG_CONTEXT>",
            "context_image_token": "<IMG_CONTEXT>",
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "video_token": "<video>",
        },
        "shown": "<IMG_CONTEXT>",
        "images": {"size": {"height": 56, "width": 56}},
        "processor": {"image_seq_length": 4},
        "config": {"vision_config": {"image_size": 56}},
    },
    "qwen2_vl": _qwen(14),
    "qwen3_vl_moe": _qwen(16, depth=2, deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(16),
}


class PixtralSteps:
    """Pixtral's processor needs torchvision, so its steps are taken one by one here."""

    image_token = "[IMG]"

    def __init__(self, images, tokenizer):
        self._images = images
        self.tokenizer = tokenizer

    def __call__(self, text, images, **options):
        pixels = self._images(images, patch_size=28, return_tensors="pt")
        placeholders = []
        for height, width in pixels["image_sizes"].tolist():
            tokens = (["[IMG]"] * (width // 28) + ["[IMG_BREAK]"]) * (height // 28)
            placeholders.append("".join([*tokens[:-1], "[IMG_END]"]))
        return {**self.tokenizer([text[0].replace("[IMG]", "{}").format(*placeholders)], **options), **pixels}


def save_vision_model(folder, model_type):
    """Saves a tiny model with its processor, and returns transformers' model, and its processor without video."""
    family = VISION_FAMILIES[model_type]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end_of_utterance>", *family["tokens"].values()])
    template = make_template(family["shown"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, extra_special_tokens=family["tokens"]
    )
    tokenizer.save_pretrained(folder)

    ids = {f"{name}_id": backend.token_to_id(token) for name, token in family["tokens"].items()}
    config = transformers.AutoConfig.for_model(model_type, **family.get("config", {}))
    token_ids = {name: ids[name] for name in ("image_token_id", "vision_start_token_id") if name in ids}
    assert max(ids.values()) < VOCABULARY
    model = save_shrunk(folder, config, **token_ids)

    names = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[
        model_type.removesuffix("_moe")
    ]
    images = getattr(transformers, names["pil"])(**family["images"])
    images.save_pretrained(folder)
    options = family.get("processor", {})
    (folder / "processor_config.json").write_text(json.dumps(options))
    if model_type == "mistral3":
        return model, PixtralSteps(images, tokenizer)
    base = transformers.PROCESSOR_MAPPING[type(config)]
    without_video = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(base.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    return model, without_video(**parts, **options, chat_template=template)
