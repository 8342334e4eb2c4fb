"""A tiny Idefics3, with a tokenizer of single bytes, that needs no download."""

import tokenizers
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.engine import TINY, save_tiny

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}assistant:"
)
CONTROLS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
VOCABULARY = 256 + len(CONTROLS)
TEXT = {**TINY, "vocab_size": VOCABULARY, "max_position_embeddings": 4096, "eos_token_id": None}


def save_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(CONTROLS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_idefics3(folder):
    """Returns transformers' processor and model."""
    vision = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **TEXT},
        vision_config={**vision, "image_size": 32, "patch_size": 4, "initializer_range": 0.3},
        **{"scale_factor": 2, "image_token_id": 256, "pad_token_id": 0},
    )
    model = save_tiny(folder, config, transformers.AutoModelForImageTextToText)
    images = Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    images.save_pretrained(folder)
    return transformers.Idefics3Processor(images, save_tokenizer(folder), 16, chat_template=TEMPLATE), model
