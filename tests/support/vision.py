"""Tiny checkpoints of any of transformers' vision models, each with a tokenizer and a processor that fit it."""

import inspect
import json
import re
import sys
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests.support.shrinking import VOCABULARY, save_shrunk
from tests.support.zoo import make_template

TILE_PATCHES = 4
"""The patches along one side of a tower's square."""

_COUNTS = {"image_seq_len", "image_seq_length", "num_image_tokens"}
"""The names under which processors are told how many tokens a square takes."""
_QWEN = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_GEMMA = {"image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}


def _qwen(patch_size, **vision):
    images = {"patch_size": patch_size, "min_pixels": 4 * patch_size**2, "max_pixels": 160 * patch_size**2}
    return {"tokens": _QWEN, "shown": _QWEN_IMAGE, "images": images, "config": {"vision_config": vision}}


# These families are made like their real checkpoints. Each has its named tokens, what its template shows for an image,
# and the settings of its image processor, its processor and its config. Rules give whatever is not said.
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

# What the rules cannot give for the other families. One that is "like" another has that family's processors.
_SPECIAL = {
    "aria": {
        "images": {"max_image_size": 490, "min_image_size": 336},
        "config": {"vision_config": {"image_size": 490, "patch_size": 14}},
    },
    "cosmos3_omni": {"like": "qwen3_vl"},
    "glm_ocr": {"like": "glm46v"},
    "glmga": {"like": "glm46v"},
    "deepseek_ocr2": {"images": {"size": {"height": 1024, "width": 1024}}},
    "fuyu": {"shown": ""},  # its processor puts the image first
    "got_ocr2": {"images": {"size": {"height": 1024, "width": 1024}}},
    "granite4_vision": {"processor": {"downsample_rate": "1/2"}},
    "mistral_large4": VISION_FAMILIES["mistral3"],
    "paligemma": {"images": {"image_seq_length": 256}},
    "qwen2_5_omni_thinker": {"like": "qwen2_5_omni", "opens_with": "vision_bos_token"},
    "qwen3_omni_moe_thinker": {"like": "qwen3_omni_moe", "opens_with": "vision_bos_token"},
    "vipllava": {"config": {"vision_feature_layer": [-2, -1]}},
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


def save_vision_model(folder, model_type, **changes):
    """Saves a tiny model with its processor, and returns transformers' model, and its processor without video.

    `changes` are laid over the family's entry above. The processor's `shown` is what the chat template writes for an
    image. An `ImportError` means that transformers cannot prepare or encode images with the installed packages.
    """
    family = (VISION_FAMILIES | _SPECIAL).get(model_type, {}) | changes
    config = transformers.AutoConfig.for_model(model_type, **family.get("config", {}))
    if "images" not in family:
        _shrink_squares(config)
    like = family.get("like", model_type)
    images = _image_processor(like, config, family)
    processor_name = PROCESSOR_MAPPING_NAMES[like]
    tokenizer = _tokenizer(processor_name, config, family)
    options = _processor_options(processor_name, config) | family.get("processor", {})
    processor = _processor(processor_name, images, tokenizer, options)
    shown = family["shown"] if "shown" in family else _shown(processor)
    model = save_shrunk(folder, config, **_token_ids(config, processor, shown, family))
    for name in options.keys() & _COUNTS if "tokens" not in family else ():
        options[name] = _rows_of_a_tile(model, images)

    tokenizer.chat_template = make_template(shown)
    processor = _processor(processor_name, images, tokenizer, options)
    processor.chat_template = tokenizer.chat_template
    processor.shown = shown
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({**options, "processor_class": processor_name}))
    return model, processor


def _tower_config(config):
    return getattr(config, "vision_config", None) or config


def _first(size):
    return size[0] if isinstance(size, list | tuple) else size


def _shrink_squares(config):
    """Makes a tower's square a few patches wide."""
    tower = _tower_config(config)
    if getattr(tower, "image_size", None) and hasattr(tower, "patch_size"):
        side = TILE_PATCHES * _first(tower.patch_size)
        tower.image_size = side if isinstance(tower.image_size, int) else [side, side]
        if hasattr(config, "image_grid_pinpoints"):
            config.image_grid_pinpoints = [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]


def _image_processor(model_type, config, family):
    """Builds the family's Pillow image processor, with the tower's sizes."""
    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or IMAGE_PROCESSOR_MAPPING_NAMES[_sibling(model_type)]
    image_class = getattr(transformers, names.get("pil") or names["torchvision"])
    defaults = image_class().to_dict()
    if "tokens" in family:
        return image_class(**family["images"])
    tower = _tower_config(config)
    patch = _first(getattr(tower, "patch_size", 16))
    side = TILE_PATCHES * patch
    size = dict(defaults.get("size") or {})
    if size.keys() == {"shortest_edge", "longest_edge"} and "merge_size" in defaults:  # these count pixels
        size = {"shortest_edge": 16 * patch**2, "longest_edge": 160 * patch**2}
    else:
        size = {name: 3 * side if name == "longest_edge" else side for name in size}
    settings = {
        "size": size,
        "crop_size": {"height": side, "width": side},
        "max_image_size": {"longest_edge": side},
        "patch_size": patch,
        "merge_size": getattr(tower, "spatial_merge_size", None),
        "temporal_patch_size": getattr(tower, "temporal_patch_size", 1),
        "image_grid_pinpoints": getattr(config, "image_grid_pinpoints", None),
    }
    settings = {name: value for name, value in settings.items() if value and type(defaults.get(name)) is type(value)}
    return image_class(**settings | family.get("images", {}))


def _sibling(model_type):
    """Returns a model type that has the same processor, and an image processor."""
    name = PROCESSOR_MAPPING_NAMES[model_type]
    return next(other for other in IMAGE_PROCESSOR_MAPPING_NAMES if PROCESSOR_MAPPING_NAMES.get(other) == name)


def _tokens_in_code(processor_name, config):
    """Returns the tokens that a processor or a config knows by name, and those that the processor's code spells out."""
    source = Path(inspect.getfile(getattr(transformers, processor_name))).read_text()
    names = re.findall(r"tokenizer\.(?!add_|eos_)(\w+_token)(?:_id)?\b", source)
    names += re.findall(r'"(\w+_token)_id"', source)
    names += [name.removesuffix("_id") for name in _id_names(config)]
    defaults = dict(re.findall(r'self\.(\w+_token) = .*?"(<[^"]+>)"', source))
    named = {name: defaults.get(name, f"<{name}>") for name in sorted(names)}
    return named, sorted(set(re.findall(r"<[\w|/:-]+>|\|[A-Z]+\|", source)))


def _tokenizer(processor_name, config, family):
    """Builds a tokenizer of bytes and special tokens."""
    named, spelt = (family["tokens"], []) if "tokens" in family else _tokens_in_code(processor_name, config)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end_of_utterance>", *named.values(), *spelt])
    assert backend.get_vocab_size() <= VOCABULARY
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named)


def _id_names(config):
    """Returns the names of the config's ids of tokens that have to do with media."""
    names = [name.replace("_index", "_id") for name in config.to_dict()]
    return [name for name in names if name.endswith("_token_id") and not name.startswith(("pad", "bos", "eos"))]


def _token_ids(config, processor, shown, family):
    """Returns the config's ids of tokens as the processor has them, or else as the tokenizer has."""
    ids = {}
    for name in _id_names(config):
        token_id = getattr(processor, name, None) or getattr(processor.tokenizer, name, None)
        if token_id:
            ids[name] = token_id
    # The token that a template writes is not always the one that takes the image's embeddings.
    prompt = processor(text=[shown], images=[Image.new("RGB", (99, 99))], padding=False, return_tensors="pt")
    ids["image_token_id"] = int(prompt["input_ids"][0].mode().values)
    if "opens_with" in family:
        ids["vision_start_token_id"] = getattr(processor.tokenizer, family["opens_with"] + "_id")
    if hasattr(config, "visual_indicator_token_ids"):
        markers = [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]
        ids["visual_indicator_token_ids"] = processor.tokenizer.convert_tokens_to_ids(markers)
    return ids


def _processor_options(processor_name, config):
    if processor_name == "PixtralProcessor":
        return {}
    tower = _tower_config(config)
    known = {
        "patch_size": _first(getattr(tower, "patch_size", None)),
        "img_size": getattr(tower, "image_size", None),
        "num_additional_image_tokens": int(tower.model_type == "clip_vision_model"),
        "vision_feature_select_strategy": "default",
        **dict.fromkeys(_COUNTS, 9),
    }
    known |= {
        name: getattr(config, name)
        for name in ("vision_feature_select_strategy", "downsample_factor")
        if hasattr(config, name)
    }
    accepted = inspect.signature(getattr(transformers, processor_name).__init__).parameters
    return {name: value for name, value in known.items() if name in accepted and value is not None}


def _processor(name, images, tokenizer, options):
    if name == "PixtralProcessor":
        return PixtralSteps(images, tokenizer)
    base = getattr(transformers, name)
    without_video = type(name, (base,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(base.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    with mock.patch.object(sys.modules[base.__module__], "num2words", str, create=True):  # it is only for video
        return without_video(**parts, **options)


@torch.inference_mode()
def _rows_of_a_tile(model, images):
    """Counts the embeddings that the tower makes of one square, which some processors have to be told."""
    if hasattr(model.config, "image_grid_pinpoints"):
        return TILE_PATCHES**2
    inputs = images([Image.new("RGB", (20, 20))], return_tensors="pt")
    side = _first(_tower_config(model.config).image_size)
    accepted = inspect.signature(model.base_model.get_image_features).parameters
    features = model.base_model.get_image_features(**{name: inputs[name] for name in inputs if name in accepted})
    rows = sum(image.numel() for image in features.pooler_output) // model.get_input_embeddings().embedding_dim
    return rows // (inputs["pixel_values"].numel() // (3 * side**2))


def _shown(processor):
    """A template puts an image between the tokens that open and close one, unless the processor does."""
    token = str(getattr(processor, "image_placeholder_token", getattr(processor, "image_token", "<image_token>")))
    writes = inspect.getsource(type(processor).replace_image_token)
    for start, end in (("vision_bos", "vision_eos"), ("vision_start", "vision_end"), ("image_start", "image_end")):
        pair = [getattr(processor.tokenizer, f"{name}_token", None) for name in (start, end)]
        if all(pair) and start not in writes:
            return token.join(pair)
    return token
