"""A tiny checkpoint of each family, with a tokenizer of single bytes, and what transformers makes of a question."""

import base64
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.engine import TINY, save_tiny
from tests.support.families import save_whisper
from tests.support.prompts import RATE, wav
from tests.support.talkers import save_talker

CONTROL_TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    "<s>",
    "<|AUDIO|>",
    "<|audio_bos|>",
    "<|audio_eos|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|im_start|>",
    "<|im_end|>",
]
IDS = {token: 256 + index for index, token in enumerate(CONTROL_TOKENS)}
TEXT = {**TINY, "vocab_size": 301, "max_position_embeddings": 4608, "eos_token_id": None}
WIDE = {"hidden_size": 2048, "head_dim": 8, "initializer_range": 0.04}
VISION_TOWER = {"hidden_size": 40, "intermediate_size": 57, "initializer_range": 0.3}
AUDIO_TOWER = {
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 41,
    "num_mel_bins": 80,
    "initializer_range": 0.3,
}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
QWEN_TOKENS = {
    "image_token_id": IDS["<image>"],
    "video_token_id": 300,
    "vision_start_token_id": IDS["<|vision_start|>"],
}
QWEN_TOWER = {**VISION_TOWER, "hidden_size": 48, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 48}

_HOOK_LOCK = threading.Lock()  # a hook on a model affects every thread that runs it


def make_template(image="<image>", audio=""):
    """Returns a chat template that writes these strings in place of an image and of a recording."""
    parts = f"part.text if part.type == 'text' else '{image}' if part.type == 'image' else '{audio}'"
    return (
        "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}{{ " + parts + " }}{% endfor %}{% endif %}"
        "<end_of_utterance>{% endfor %}assistant:"
    )


@dataclass
class Reference:
    """transformers' own model of a tiny chat checkpoint."""

    model: transformers.PreTrainedModel
    inputs: Callable
    """Turns a user's parts (text, images and samples) into the model's keyword arguments."""
    takes: tuple[str, ...] = ()
    """The kinds of media that the model takes: "image", "audio" or both."""

    @torch.inference_mode()
    def logits(self, parts, answer):
        """Returns the prompt's token ids, and the logits at each position of the answer."""
        inputs = dict(self.inputs(parts))
        prompt = inputs.pop("input_ids")[0].tolist()
        # An answer may hold a media token, which transformers would take for a placeholder to fill. So the answer's
        # ids are zeros, and a hook supplies its real embeddings.
        ids = torch.tensor([prompt + [0] * (len(answer) - 1)])
        embed_tokens = self.model.get_input_embeddings()
        inputs["attention_mask"] = torch.ones_like(ids)
        if "image_grid_thw" in inputs and "omni" not in self.model.config.model_type:
            inputs["mm_token_type_ids"] = (ids == IDS["<image>"]).int()
        with _HOOK_LOCK:
            embedded = embed_tokens(torch.tensor([prompt + answer[:-1]]))
            with embed_tokens.register_forward_hook(lambda *_: embedded):
                return prompt, self.model(input_ids=ids, use_cache=False, **inputs).logits[0, -len(answer) :]


def split(parts):
    """Turns a user's parts into transformers' messages, and the images and sounds that go beside them."""
    content = []
    images = []
    sounds = []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        elif hasattr(part, "dtype"):
            content.append({"type": "audio"})
            sounds.append(part)
        else:
            content.append({"type": "image"})
            images.append(part)
    return [{"role": "user", "content": content}], images, sounds


def save_tokenizer(folder, chat_template=None, bos=False):
    """Saves and returns a tokenizer whose ids are the 256 bytes and then `CONTROL_TOKENS`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(CONTROL_TOKENS)
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", IDS["<s>"])]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=chat_template, bos_token="<s>"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def processor_inputs(processor, **options):
    """Returns a `Reference.inputs` that uses transformers' processor."""

    def inputs(parts):
        messages, images, sounds = split(parts)
        media = {}
        if images:
            media = {"images": images}
        elif sounds:
            media = {"audio": sounds, "sampling_rate": RATE}
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return processor(text=text, return_tensors="pt", **media, **options)

    return inputs


def save_text(folder, model_type, **changes):
    model = save_tiny(folder, transformers.AutoConfig.for_model(model_type, **TEXT | changes))
    tokenizer = save_tokenizer(folder, make_template())
    return Reference(model, lambda parts: tokenizer.apply_chat_template(split(parts)[0], return_tensors="pt"))


def save_infinite_embedding(folder):
    """Saves a Llama in which the embedding of a tilde is infinite."""
    reference = save_text(folder, "llama", tie_word_embeddings=False)
    tilde = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("~")
    reference.model.get_input_embeddings().weight.data[tilde] = torch.inf
    reference.model.save_pretrained(folder)
    return reference


def save_idefics3(folder):
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **TEXT},
        vision_config={
            **VISION_TOWER,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 4,
        },
        scale_factor=2,
        image_token_id=IDS["<image>"],
        pad_token_id=0,
    )
    model = save_tiny(folder, config, transformers.AutoModelForImageTextToText)
    images = Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    images.save_pretrained(folder)
    processor = transformers.Idefics3Processor(
        images, save_tokenizer(folder, make_template()), 16, chat_template=make_template()
    )
    return Reference(model, processor_inputs(processor, input_data_format="channels_last"), ("image",))


def save_llava(folder, tower="clip", text=TEXT, **options):
    vision = {**VISION_TOWER, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 24, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config={"model_type": f"{tower}_vision_model", **vision},
        text_config={"model_type": "llama", **text},
        image_token_index=IDS["<image>"],
        **options,
    )
    model = save_tiny(folder, config, transformers.AutoModelForImageTextToText)
    if tower == "clip":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
    else:
        images = transformers.SiglipImageProcessorPil(size={"height": 24, "width": 24})
    processor = transformers.LlavaProcessor(
        images,
        save_tokenizer(folder, bos=True),
        patch_size=4,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        chat_template=make_template(),
        num_additional_image_tokens=int(tower == "clip"),
    )
    processor.save_pretrained(folder)
    return Reference(model, processor_inputs(processor), ("image",))


def repeat_token(text, token, counts):
    """Repeats each occurrence of a token in the text as often as the next of `counts` says."""
    return text.replace(token, "{}").format(*(token * count for count in counts))


def qwen_inputs(folder, features=None):
    """Saves a Qwen's tokenizer and preprocessor config, and returns its `Reference.inputs`.

    Qwen's processors need torchvision for video, so their steps are taken one by one here.
    """
    pixels = Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=64 * 40)
    tokenizer = save_tokenizer(
        folder, make_template("<|vision_start|><image><|vision_end|>", "<|audio_bos|><|AUDIO|><|audio_eos|>")
    )
    (folder / "preprocessor_config.json").write_text(
        json.dumps(pixels.to_dict() | (features.to_dict() if features else {}))
    )

    def inputs(parts):
        messages, images, sounds = split(parts)
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        media_inputs = {}
        if images:
            media_inputs |= pixels(images, return_tensors="pt")
            rows = media_inputs["image_grid_thw"].prod(1) // 4  # four patches are merged into a row
            text = repeat_token(text, "<image>", rows.tolist())
        if sounds:
            spectra = features(sounds, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt")
            media_inputs |= {
                "input_features": spectra["input_features"],
                "feature_attention_mask": spectra["attention_mask"],
            }
            after_convolution = (spectra["attention_mask"].sum(1) - 1) // 2 + 1
            after_pooling = (after_convolution - 2) // 2 + 1
            text = repeat_token(text, "<|AUDIO|>", after_pooling.tolist())
        return {"input_ids": tokenizer(text, return_tensors="pt")["input_ids"], **media_inputs}

    return inputs


def save_qwen2_5_vl(folder):
    vision = {**QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**TEXT, "rope_parameters": MROPE}, vision_config=vision, **QWEN_TOKENS
    )
    return Reference(
        save_tiny(folder, config, transformers.AutoModelForImageTextToText), qwen_inputs(folder), ("image",)
    )


def save_qwen3_vl(folder):
    text = {**TEXT, "num_hidden_layers": 3, "head_dim": 12, "rope_parameters": MROPE}
    vision = {**QWEN_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **QWEN_TOKENS)
    return Reference(
        save_tiny(folder, config, transformers.AutoModelForImageTextToText), qwen_inputs(folder), ("image",)
    )


def save_omni(folder):
    thinker = {
        "text_config": {**TEXT, "rope_parameters": MROPE},
        "vision_config": {**QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        "audio_config": {**AUDIO_TOWER, "n_window": 20, "output_dim": 48},
        "image_token_index": IDS["<image>"],
        "audio_token_index": IDS["<|AUDIO|>"],
        "video_token_index": 300,
        "audio_start_token_id": IDS["<|audio_bos|>"],
        "vision_start_token_id": IDS["<|vision_start|>"],
    }
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    torch.manual_seed(0)
    model = transformers.Qwen2_5OmniForConditionalGeneration(config).eval()
    for parameter in model.parameters():  # this model ignores its parts' `initializer_range`
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    inputs = qwen_inputs(folder, transformers.WhisperFeatureExtractor())
    return Reference(model.thinker, inputs, ("image", "audio"))


def save_qwen2_audio(folder):
    config = transformers.Qwen2AudioConfig(
        audio_config=AUDIO_TOWER, text_config={"model_type": "qwen2", **TEXT}, audio_token_index=IDS["<|AUDIO|>"]
    )
    model = save_tiny(folder, config, transformers.AutoModelForSeq2SeqLM)
    features = transformers.WhisperFeatureExtractor()
    features.save_pretrained(folder)
    return Reference(
        model, processor_inputs(transformers.Qwen2AudioProcessor(features, save_tokenizer(folder))), ("audio",)
    )


def save_tekken(folder):
    """Saves and returns a tokenizer of single bytes in Mistral's own format."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    names = {token["rank"]: token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS}
    names |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    spectrum = {"num_mel_bins": 80, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 296, "default_num_special_tokens": 40, "version": "v7"},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(bytes([rank])).decode(), "token_str": None}
            for rank in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": names.get(rank, f"<SPECIAL_{rank}>"), "is_control": True} for rank in range(40)
        ],
        "audio": {"sampling_rate": RATE, "frame_rate": 12.5, "chunk_length_s": 30.0, "audio_encoding_config": spectrum},
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return transformers.MistralCommonBackend(folder / "tekken.json")


def save_voxtral(folder):
    audio = {
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_mel_bins": 80,
        "initializer_range": 0.3,
    }
    config = transformers.VoxtralConfig(
        audio_config=audio, text_config={"model_type": "llama", **TEXT, "head_dim": 12}, audio_token_id=24
    )
    model = save_tiny(folder, config, transformers.AutoModelForSeq2SeqLM)
    features = transformers.WhisperFeatureExtractor()
    features.save_pretrained(folder)
    processor = transformers.VoxtralProcessor(features, save_tekken(folder))

    def inputs(parts):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "audio", "base64": wav(part)}
            for part in parts
        ]
        return processor.apply_chat_template([{"role": "user", "content": content}], tokenize=True, return_dict=True)

    return Reference(model, inputs, ("audio",))


def save_transcriber(folder):
    """Saves a Whisper, and returns a function that transcribes samples with transformers."""
    model = save_whisper(folder)
    tokenizer = save_tokenizer(folder)

    def transcribe(samples):
        features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=RATE, return_tensors="pt")
        generated = model.generate(**features, task="transcribe", max_new_tokens=60, return_dict_in_generate=True)
        return tokenizer.decode(generated["sequences"][0][1:]).strip()

    return transcribe


SLIDING = {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]}
# The chat models that are compared with transformers in every layout. Each function returns a `Reference`.
ZOO = {
    "llama": lambda folder: save_text(folder, "llama", tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "mistral": lambda folder: save_text(folder, "mistral", sliding_window=20, num_key_value_heads=1),
    "qwen2": lambda folder: save_text(folder, "qwen2"),
    "qwen3": lambda folder: save_text(folder, "qwen3", head_dim=24),
    "gemma3": lambda folder: save_text(folder, "gemma3_text", head_dim=16, num_key_value_heads=1, **SLIDING),
    "gpt_neox": lambda folder: save_text(folder, "gpt_neox"),
    "three heads": lambda folder: save_text(folder, "llama", num_attention_heads=3, num_key_value_heads=3),
    "idefics3": save_idefics3,
    "llava": save_llava,
    "llava with siglip": lambda folder: save_llava(
        folder, "siglip", vision_feature_select_strategy="full", vision_feature_layer=[-2, -1]
    ),
    "qwen2.5-vl": save_qwen2_5_vl,
    "qwen3-vl": save_qwen3_vl,
    "qwen2.5-omni": save_omni,
    "qwen2-audio": save_qwen2_audio,
    "voxtral": save_voxtral,
}
# "ending" has an end token, which the models above lack, and "endless" is a talker that never stops by itself.
OTHERS = {
    "whisper": save_transcriber,
    "wide llava": lambda folder: save_llava(folder, text=TEXT | WIDE),
    "ending": lambda folder: save_text(folder, "llama", eos_token_id=IDS["<end_of_utterance>"]),
    "pocket": lambda folder: save_talker(folder, "pocket_tts"),
    "phonon": lambda folder: save_talker(folder, "gradium_phonon_tts"),
    "infinite embedding": save_infinite_embedding,
    "endless": lambda folder: save_talker(folder, "pocket_tts", threshold=1e9),
}


class Zoo(dict):
    """Maps each name in `ZOO` and `OTHERS` to its reference. A checkpoint is saved when it is first asked for."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        folder = self.root / name
        folder.mkdir()
        self[name] = (ZOO | OTHERS)[name](folder)
        return self[name]

    def model(self, checkpoint, **fields):
        """Returns an entry of `spec.models` for a checkpoint, with float32 KV."""
        assert self[checkpoint]  # saves it
        cache = {"dtype": "float32", **fields.pop("kvCache", {})}
        return {"name": checkpoint, "uri": f"file://{self.root / checkpoint}", "kvCache": cache, **fields}
