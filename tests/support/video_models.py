"""Tiny checkpoints that take video, and what transformers' own processors, with torchvision, make of a clip for each.

torchvision cannot be installed beside every build of torch. So those results are recorded, in an environment that has
torchvision, transformers, av and num2words, by `record_videos.py`. docs/contributing.md has the commands.
"""

import json
from pathlib import Path

import tokenizers
import transformers

from tests.support.shrinking import save_shrunk

RECORD = Path(__file__).with_name("videos.json")

_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def _qwen(version, most_pixels, **vision):
    patch_size = {2: 14, 3: 16}[version]
    size = {"shortest_edge": 4 * patch_size**2, "longest_edge": most_pixels}
    return {
        "tokens": _QWEN_TOKENS,
        "shown": [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")],
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch_size, "size": size},
        "video": {"video_processor_type": f"Qwen{version}VLVideoProcessor", "size": size},
        "config": {"vision_config": vision},
    }


# For each model type: its named tokens, what its template shows for an image and for a video, and its settings.
VIDEO_FAMILIES = {
    "qwen2_vl": _qwen(2, 6000),
    "qwen2_5_vl": _qwen(2, 6000, tokens_per_second=4),
    "qwen3_vl": _qwen(3, 70_000, depth=2, deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": _qwen(3, 70_000, depth=2, deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(3, 70_000),
    "gemma4": {
        "tokens": {
            **{"image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
            **{"video_token": "<|video|>", "audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        },
        "shown": ["<image>", "<|video|>"],
        "images": {"max_soft_tokens": 70},
        "video": {"num_frames": 3},
        "config": {"text_config": {"use_bidirectional_attention": "vision"}, "vision_config": {}},
    },
    "internvl": {
        "tokens": {
            **{"image_token": "<IMG_CONTEXT>", "context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"},
            **{"start_image_token": "<img>", "end_image_token": "</img>"},
        },
        "shown": ["<IMG_CONTEXT>", "<video>"],
        "images": {"size": {"height": 56, "width": 56}},
        "video": {"size": {"height": 56, "width": 56}},
        "processor": {"image_seq_length": 4},
        "config": {"vision_config": {"image_size": 56}},
    },
}


def save_video_model(folder, model_type):
    """Saves a tiny model with the settings of its processors, and returns transformers' model."""
    family = VIDEO_FAMILIES[model_type]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(family["tokens"].values()))
    image, video = family["shown"]
    template = (
        "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else '{image}' if part.type == 'image' else '{video}' }}}}"
        "{% endfor %}{% endfor %}assistant:"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, extra_special_tokens=family["tokens"]
    ).save_pretrained(folder)

    config = transformers.AutoConfig.for_model(model_type, **family["config"])
    names = [name for name in ("image_token", "video_token", "vision_start_token") if name in family["tokens"]]
    model = save_shrunk(folder, config, **{f"{name}_id": backend.token_to_id(family["tokens"][name]) for name in names})
    files = {"preprocessor": "images", "video_preprocessor": "video", "processor": "processor"}
    for file, settings in files.items():
        (folder / f"{file}_config.json").write_text(json.dumps(family.get(settings, {})))
    return model
